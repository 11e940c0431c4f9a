// What every contestant does alike: the sizes, the work on each cache line, the cores, and the clock.
//
// Each program is run as `PROGRAM CASE TOKENS HIDDEN [ARG...]`, and prints the median and the 99th percentile of a
// round trip in microseconds. Some then print the bytes that a round trip puts on the wire.
#pragma once

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "afdlink/base/bits.h"
#include "afdlink/base/cpu_claim.h"
#include "afdlink/base/memory.h"
#include "afdlink/base/socket.h"
#include "afdlink/daemon/cli/process.h"
#include "afdlink/daemon/cli/workload.h"

namespace afdlink::bench {

struct Latency {
  explicit Latency(std::span<Nanos> times) {
    std::ranges::sort(times);
    p50_us = Seconds(workload::percentile(times, 50)).count() * 1e6;
    p99_us = Seconds(workload::percentile(times, 99)).count() * 1e6;
  }

  void print() const { fmt::print("{} {}\n", p50_us, p99_us); }

  double p50_us;
  double p99_us;
};

// Where the other side need not know the count. The first fifth of the round trips, and at least two, only warm up.
Latency measure_for(Seconds duration, const auto& round_trip) {
  constexpr size_t kFewest = 7, kMost = 1 << 20;
  std::vector<Nanos> times;
  times.reserve(kMost);
  round_trip();  // It faults pages in, which must not use the time up.
  Nanos last = now();
  for (const auto end = last + duration; times.size() < kFewest || (last < end && times.size() < kMost);) {
    round_trip();
    const Nanos time = now();
    times.push_back(time - std::exchange(last, time));
  }
  return Latency(std::span(times).subspan(times.size() / 5));
}

struct Run {
  Run(int argc, char** argv) : arguments(argv + 1, argv + argc) {}

  std::vector<std::string> arguments;
  std::string name = arguments.at(0);
  int tokens = std::stoi(arguments.at(1));
  int hidden = std::stoi(arguments.at(2));

  // Dense: one byte per value out, and two back.
  uint64_t request_bytes = uint64_t{1} * tokens * hidden;
  uint64_t reply_bytes = 2 * request_bytes;

  // A 99th percentile needs many more round trips than a median, and a last argument of "many" asks for them.
  int timed = arguments.back() == "many"
                  ? 2000
                  : std::clamp<int>((name == "routed" || fan_out() ? 8000 : 40000) / tokens, 40, 20000);
  int warm_up = timed / 4;

  // One attention rank and eight FFN ranks, which share side 1 unless the last argument is "free".
  bool fan_out() const { return name.starts_with("fan-out"); }

  Group routed_group() const {
    return resolved({.name = "bench",
                     .ffn_ranks = fan_out() ? 8 : 1,
                     .hidden = hidden,
                     .max_tokens = tokens,
                     .stages = 1,
                     .moe = Moe{.experts = workload::kExperts, .topk = workload::kTopk, .wire = Wire::kFp8E4m3}});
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
    Latency(std::span(times).subspan(warm_up)).print();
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

// Memory that a fork shares, on the pages that blocks have.
inline Mapping shared_buffer(uint64_t bytes) {
  bytes = round_up(bytes + 1, kMapAlignment);
  return {create_shared_memory("bench", bytes).get(), 0, bytes, Access::kWrite};
}

// A stream socket. One that does not block is busy-polled, which is faster.
class Stream {
 public:
  Stream() = default;
  explicit Stream(Fd socket) : socket_(std::move(socket)) {}

  uint64_t write_some(const void* data, uint64_t bytes) const { return moved(::send(socket_.get(), data, bytes, 0)); }
  uint64_t read_some(void* data, uint64_t bytes) const { return moved(::recv(socket_.get(), data, bytes, 0)); }

  void write(const void* data, uint64_t bytes) const {
    for (uint64_t done = 0; done < bytes;) done += write_some(static_cast<const char*>(data) + done, bytes - done);
  }
  void read(void* data, uint64_t bytes) const {
    for (uint64_t done = 0; done < bytes;) done += read_some(static_cast<char*>(data) + done, bytes - done);
  }

 private:
  static uint64_t moved(ssize_t bytes) {
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN)) throw Unavailable("the socket failed");
    return std::max<ssize_t>(bytes, 0);
  }

  Fd socket_;
};

inline std::array<Stream, 2> tcp_pair() {
  const Fd listener = listen_tcp(Address(kLoopback, 0));
  Fd near = dial_tcp(Address::local(listener.get()));
  await_fd(listener.get(), POLLIN, 5s);
  return {Stream(std::move(near)), Stream(accept_connection(listener))};
}

// Expert compute is left out: the same ordinary numbers answer every batch.
inline Mapping expert_outputs(const Group& group) {
  Mapping memory = Mapping::anonymous(routed_layout(group).reply_bytes(capacity(group, 0)));
  std::memset(memory.data(), 0x3f, memory.size());
  return memory;
}

// Side 0 is attention and side 1 is FFN. Each has a core.
inline const std::vector<int>& cpus_of_side(int side) {
  static const std::vector<Core> cores = allowed_cores();
  return cores.at(side).cpus;
}

inline void move_to_side(int side) { pin_this_thread(cpus_of_side(side)); }

inline void take_place(const Run& run, int side) {
  if (run.arguments.back() != "free") return move_to_side(side);
  std::vector<int> both = cpus_of_side(0);
  both.insert(both.end(), cpus_of_side(1).begin(), cpus_of_side(1).end());
  pin_this_thread(both);
}

inline void run_sides(const std::function<void()>& attention, const std::function<void()>& ffn) {
  move_to_side(1);
  ChildProcess child(ffn);
  move_to_side(0);
  attention();
  if (child.exit_status(10s) != 0) throw Unavailable("the FFN side failed");
}

}  // namespace afdlink::bench
