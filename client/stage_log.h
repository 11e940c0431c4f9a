// Writing and reading a StageLog in the rank's own control area.
#pragma once

#include "afdlink/client/attention.h"
#include "afdlink/client/rank.h"

namespace afdlink {

// Adds one exchange, which counts once `finish` is called.
class LogEntry {
 public:
  LogEntry(const Rank& rank, int stage);

  void set_pair(int ffn, const PairTimes& times) const {
    entry_[StageLog::kExchangeWords + ffn].store(std::bit_cast<uint64_t>(times), std::memory_order_release);
  }
  void finish(const ExchangeTimes& times, uint64_t request_bytes, uint64_t reply_bytes) const;

 private:
  std::atomic<uint64_t>* const head_;
  std::atomic<uint64_t>* const entry_;
};

std::atomic<uint64_t>* log_of(const Rank& rank, int stage);
// Throws InvalidArgument if the log does not have that request.
Timings read_timings(const Rank& rank, const Handle& handle);

}  // namespace afdlink
