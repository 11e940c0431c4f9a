// What a server has read from one rank's control area: histograms since it attached, and a sample of its last seconds.
#pragma once

#include <deque>
#include <random>

#include "afdlink/base/clock.h"
#include "afdlink/daemon/server/local_rank.h"
#include "afdlink/daemon/server/monitor/series.h"
#include "afdlink/proto/exchange_log.h"

namespace afdlink {

// Of one FFN rank, as all of a node's attention ranks see it. A set for each pair would be too many series.
struct PairHistograms {
  Histogram wire;
  Histogram queue;
  Histogram compute;
};
using GroupHistograms = std::vector<PairHistograms>;

class RankHistory {
 public:
  static constexpr Nanos kWindow = 5s;

  // `pairs` is null for an FFN rank.
  RankHistory(std::shared_ptr<const LocalRank> rank, std::shared_ptr<GroupHistograms> pairs, Nanos time);

  const LocalRank& rank() const { return *rank_; }
  const std::shared_ptr<GroupHistograms>& pairs() const { return pairs_; }

  // Leaves the exchanges since the last call in `fresh`, and returns how many it missed.
  uint64_t update(Nanos time, std::vector<LoggedExchange>& fresh);
  // Without its waits.
  RankReading reading(Nanos time) const;
  // For how long that stage has been seen with the request that it has now.
  Nanos request_age(int stage, Nanos time) const;
  void add_series(SeriesList& series) const;
  void add_expert_series(SeriesList& series) const;

 private:
  struct Totals {
    uint64_t exchanges = 0;
    uint64_t request_bytes = 0;
    uint64_t reply_bytes = 0;
    uint64_t tokens = 0;
  };
  struct Sample {
    LoggedExchange exchange;
    int64_t round_ns = 0;  // These two, if it follows another.
    int64_t own_ns = 0;
  };
  // About a second. Each exchange in it is as likely as any other to be in the two lists.
  struct Slice {
    Nanos start;
    Totals before;
    uint64_t seen = 0;
    std::vector<Sample> samples;
    std::vector<int64_t> round_trips;
  };
  struct Stage {
    StageLogReader log;
    // Of its last exchange:
    int64_t posted_ns = 0;
    int64_t ready_ns = 0;
    int64_t answered_ns = 0;
    uint64_t own_total_ns = 0;
    // Of its last request. A GPU's has no time on this clock.
    uint64_t sequence = 0;
    Nanos first_seen{};
  };

  Totals totals() const;
  std::span<const int> experts() const;
  Labels labels() const;
  Sample follow(const LoggedExchange& exchange);
  void count(const Sample& sample);
  void summarise(RankReading& reading) const;

  std::shared_ptr<const LocalRank> rank_;
  std::shared_ptr<GroupHistograms> pairs_;
  std::vector<Stage> stages_;  // None for an FFN rank.
  std::deque<Slice> slices_;   // Oldest first.
  std::minstd_rand random_;
  uint64_t own_total_ns_ = 0;
  uint64_t missed_ = 0;
  Histogram round_trip_;
  Histogram pack_;
  Histogram combine_;
  Histogram own_;
};

}  // namespace afdlink
