// What every contestant does alike: the sizes, the work on each cache line, the cores, and the clock.
//
// Each program is run as `PROGRAM CASE TOKENS HIDDEN [ARG...]`, and prints the median and the 99th percentile of a
// round trip in microseconds.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "afdlink/base/cpu_claim.h"
#include "afdlink/base/memory.h"
#include "afdlink/daemon/cli/process.h"
#include "afdlink/proto/group.h"

namespace afdlink::bench {

struct Run {
  Run(int argc, char** argv) : arguments(argv + 1, argv + argc) {}

  std::vector<std::string> arguments;
  std::string name = arguments.at(0);
  int tokens = std::stoi(arguments.at(1));
  int hidden = std::stoi(arguments.at(2));

  // Dense: one byte per value out, and two back.
  uint64_t request_bytes = uint64_t{1} * tokens * hidden;
  uint64_t reply_bytes = 2 * request_bytes;

  int timed = std::clamp<int>((name == "routed" ? 8000 : 40000) / tokens, 40, 20000);
  int warm_up = timed / 4;

  Group routed_group() const {
    return resolved({.name = "bench",
                     .hidden = hidden,
                     .max_tokens = tokens,
                     .stages = 1,
                     .moe = Moe{.experts = 256, .topk = 8, .wire = Wire::kFp8E4m3}});
  }

  void repeat(const auto& step) const {
    for (int i = 0; i < warm_up + timed; ++i) step();
  }

  void measure(const auto& round_trip) const {
    std::vector<Nanos> times;
    times.reserve(warm_up + timed);
    Nanos last = now();
    repeat([&] {
      round_trip();
      const Nanos time = now();
      times.push_back(time - std::exchange(last, time));
    });
    std::sort(times.begin() + warm_up, times.end());
    const auto at = [&](int percent) { return Seconds(times[warm_up + (timed - 1) * percent / 100]).count() * 1e6; };
    fmt::print("{} {}\n", at(50), at(99));
  }
};

// Writes to every cache line. The byte is the low one of a bfloat16, so routed inputs stay ordinary numbers.
[[gnu::noinline]] inline void dirty(void* data, uint64_t bytes) {
  static uint8_t value = 0;
  const uint8_t next = ++value;
  for (uint64_t i = 0; i < bytes; i += kCacheLine) static_cast<volatile uint8_t*>(data)[i] = next;
}

[[gnu::noinline]] inline void touch(const void* data, uint64_t bytes) {
  for (uint64_t i = 0; i < bytes; i += kCacheLine) static_cast<const volatile uint8_t*>(data)[i];
}

// Private memory, faulted in, on huge pages where the system has them.
inline Mapping buffer(uint64_t bytes) {
  Mapping memory = Mapping::anonymous(bytes);
  std::memset(memory.data(), 1, bytes);
  return memory;
}

// Expert compute is left out: the same ordinary numbers answer every batch.
inline Mapping expert_outputs(const Group& group) {
  Mapping memory = Mapping::anonymous(routed_layout(group).reply_bytes(capacity(group, 0)));
  std::memset(memory.data(), 0x3f, memory.size());
  return memory;
}

// Side 0 is attention and side 1 is FFN. Each has a core.
inline void move_to_side(int side) {
  static const std::vector<Core> cores = allowed_cores();
  pin_this_thread(cores.at(side).cpus);
}

inline void run_sides(const std::function<void()>& attention, const std::function<void()>& ffn) {
  move_to_side(1);
  ChildProcess child(ffn);
  move_to_side(0);
  attention();
  if (child.exit_status(10s) != 0) throw Unavailable("the FFN side failed");
}

}  // namespace afdlink::bench
