// Which replica serves each of a token's experts, for every back end.
#pragma once

#include <cstdint>

#include "afdlink/proto/layout.h"

namespace afdlink::kernels {

// What a rank knows of a peer, as how gladly it gives it new work. Lower is better.
enum class Standing : uint8_t { kReady, kDrained, kSuspect, kAwaited, kLost };

struct Routing {
  uint64_t tokens = 0;
  const void* ids = nullptr;  // [tokens][topk]
  bool wide_ids = false;      // int64 rather than int32.
  const void* weights = nullptr;
  Float weight_type = Float::kFloat32;
  uint64_t sender = 0;

  constexpr int64_t id(uint64_t index) const {
    return wide_ids ? static_cast<const int64_t*>(ids)[index] : static_cast<const int32_t*>(ids)[index];
  }
};

// Where each expert is placed: expert e at routes[starts[e]] up to routes[starts[e + 1]]. Weights are unused.
struct Replicas {
  int64_t experts = 0;
  const uint32_t* starts = nullptr;
  const Route* routes = nullptr;

  // Of the expert's replicas with the best standing, number `turn` modulo their count: token t of sender s has turn
  // t + s. Nobody, if all are lost or the id is out of range.
  constexpr Route choose(int64_t id, const Standing* standings, uint32_t turn) const {
    if (id < 0 || id >= experts) return {};
    const Route* const first = routes + starts[id];
    const Route* const end = routes + starts[id + 1];
    if (end - first == 1) return standings[first->ffn_rank] == Standing::kLost ? Route{} : *first;

    Standing best = Standing::kAwaited;
    uint32_t equals = 0;
    for (const Route* replica = first; replica != end; ++replica) {
      const Standing own = standings[replica->ffn_rank];
      if (own < best) equals = 0;
      if (own <= best) best = own, ++equals;
    }
    if (equals == 0) return {};
    turn %= equals;
    const Route* chosen = first;
    while (standings[chosen->ffn_rank] != best || turn-- != 0) ++chosen;
    return *chosen;
  }
};

}  // namespace afdlink::kernels
