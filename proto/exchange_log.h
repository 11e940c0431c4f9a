// The reading side of a StageLog, and the form in which its entries travel to `afdlink trace`.
#pragma once

#include <array>
#include <atomic>
#include <span>
#include <vector>

#include "afdlink/proto/layout.h"
#include "afdlink/proto/timing.h"

namespace afdlink {

// A checked copy of an entry: its times are in order, and far from overflowing.
struct LoggedExchange {
  int stage = 0;
  bool follows = false;  // The entry before it on its stage was read too.
  ExchangeTimes times;
  std::array<PairTimes, kMaxFfnRanks> pairs;  // Those of `times.ranks`.

  // When the last reply was there, which may be long before the rank looked.
  int64_t ready_ns() const;
  // The most that a trace draws for it: three, and four for each pair.
  int64_t spans() const { return 3 + 4 * std::popcount(times.ranks); }
};

class StageLogReader {
 public:
  // It starts at the log's end.
  StageLogReader(const std::atomic<uint64_t>* words, StageLog log, int stage);

  // Appends the new entries, and returns how many more were overwritten first or made no sense.
  uint64_t read(std::vector<LoggedExchange>& exchanges);
  StageTotals totals() const;

 private:
  const std::atomic<uint64_t>* words_;
  StageLog log_;
  int stage_;
  uint64_t next_;
  bool unbroken_ = false;
};

// The stage, the ExchangeTimes, and the PairTimes of each of its ranks.
void append_words(const LoggedExchange& exchange, std::vector<uint64_t>& words);
// Takes one exchange off the front. Throws InvalidArgument.
LoggedExchange take_exchange(std::span<const uint64_t>& words);

}  // namespace afdlink
