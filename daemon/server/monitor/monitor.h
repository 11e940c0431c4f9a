// Reads the local ranks' logs on the control thread, for `status`, `trace` and the metrics.
#pragma once

#include <list>

#include "afdlink/daemon/server/monitor/rank_history.h"
#include "afdlink/proto/network.h"

namespace afdlink {

class Monitor {
 public:
  static constexpr size_t kMaxRanks = 128;  // Later ones wait for a place.
  static constexpr size_t kMaxRecordings = 4;
  // A tick looks at this many of the ranks that had nothing new, and stops once it has read this many spans.
  static constexpr ptrdiff_t kIdlePerTick = 16;
  static constexpr int64_t kSpansPerTick = 256 << 10;

  using WaitsOf = std::function<std::vector<AwaitedRequest>(const LocalRank&)>;

  void watch(std::shared_ptr<const LocalRank> rank, Nanos time);
  void forget(const LocalRank& rank, Nanos time);
  void tick(Nanos time);

  Readings readings(Nanos time, const WaitsOf& waits_of) const;
  // Takes the channel, unless it throws.
  void record(const TraceQuery& query, std::unique_ptr<Channel>& channel, Nanos time);
  void add_series(SeriesList& series) const;

 private:
  struct Recording {
    TraceQuery query;  // With the spans that are left.
    Nanos began;
    std::unique_ptr<Channel> channel;
    bool ended = false;
  };

  std::vector<const RankHistory*> histories() const;
  // Returns how many spans it read.
  int64_t update(RankHistory& history, Nanos time);
  void send_chunk(Recording& recording, const Claim& claim, uint64_t missed) const;
  static void end(Recording& recording, bool full);

  // Each is a queue, so that those whom a tick did not reach come first in the next.
  std::list<RankHistory> busy_;
  std::list<RankHistory> idle_;
  std::list<std::shared_ptr<const LocalRank>> unwatched_;
  std::vector<LoggedExchange> fresh_;
  std::list<Recording> recordings_;
};

}  // namespace afdlink
