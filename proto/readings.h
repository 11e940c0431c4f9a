// What servers tell `afdlink status` and `afdlink trace`, and what `status` makes of it. The tools ask each server
// themselves, in place of a link's hello, so that none of this burdens the scheduler.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "afdlink/proto/group.h"

namespace afdlink {

// A server answers with Readings.
struct ReadingsQuery {};

struct Spread {
  int64_t low_ns = 0;  // The lower quartile.
  int64_t median_ns = 0;
};

struct PairReading {
  int ffn = 0;
  int samples = 0;
  Spread wire;
  Spread queue;
  Spread compute;
};

// An open request that lacks replies.
struct AwaitedRequest {
  int stage = 0;
  int layer = 0;
  uint64_t ticket = 0;
  int64_t age_ms = 0;
  std::vector<int> awaited;
};

// A rank's last few seconds.
struct RankReading {
  std::string group;
  Role role = Role::kAttention;
  int rank = 0;
  uint64_t incarnation = 0;

  // Of an attention rank. The times are medians unless they say otherwise.
  int stages = 0;  // That it has used.
  double exchanges_per_s = 0;
  double bytes_per_s = 0;
  int samples = 0;
  int64_t p50_ns = 0;  // These two, from the start of packing to the end of combining.
  int64_t p99_ns = 0;
  int64_t pack_ns = 0;
  int64_t combine_ns = 0;
  int64_t reply_ns = 0;  // Until the last reply was there.
  int64_t round_ns = 0;  // From one request to the next on the same stage,
  Spread own;            // and how much of that it did not spend waiting for replies.
  std::vector<PairReading> pairs;
  std::vector<AwaitedRequest> waits;

  // Of an FFN rank.
  double tokens_per_s = 0;
  std::vector<uint64_t> serving;  // The tickets of the requests that it has taken and not answered.
};

struct Readings {
  std::string node;
  std::string trouble;  // Why ranks are missing from it.
  std::vector<RankReading> ranks;
};

// A rank or a link that holds its group up.
struct Straggler {
  std::string cause;         // compute, queue, own, wire or stuck.
  std::optional<Role> role;  // None for a link.
  int rank = 0;
  std::vector<std::string> nodes;  // A rank's, a link's two, or the one whose links are all slow.
  int64_t excess_ns = 0;
  std::string text;
};

struct Verdict {
  std::string group;
  bool measured = false;              // There were enough exchanges to go by.
  std::vector<Straggler> stragglers;  // The worst first.
};

inline constexpr int64_t kMaxTraceMs = 60'000;
inline constexpr int64_t kMaxTraceSpans = 1'000'000;

// A server answers with TraceChunks until either limit is reached, and then with a TraceEnd.
struct TraceQuery {
  int64_t duration_ms = 0;
  int64_t spans = 0;
  std::string group;  // Empty for all.
};

// Some exchanges of one attention rank.
struct TraceChunk {
  std::string group;
  int rank = 0;
  uint64_t incarnation = 0;
  // On the node's clock:
  int64_t began_ns = 0;  // The recording.
  int64_t read_ns = 0;
  bool gpu_clock = false;  // Which the exchanges' times are then on.
  uint64_t missed = 0;
  std::vector<uint64_t> words;  // See exchange_log.h.
};

struct TraceEnd {
  bool full = false;  // It ran out of spans.
};

}  // namespace afdlink
