#include "afdlink/client/stage_log.h"

#include "afdlink/base/bits.h"
#include "afdlink/client/request.h"

namespace afdlink {
namespace {

using ExchangeWords = std::array<uint64_t, StageLog::kExchangeWords>;

void add_to(std::atomic<uint64_t>& total, uint64_t amount) {
  total.store(total.load(std::memory_order_relaxed) + amount, std::memory_order_release);
}

Timings timings_of(const ExchangeTimes& times, const std::atomic<uint64_t>* pairs, int ffn_ranks) {
  Timings timings{.pack = Nanos(times.posted_ns - times.started_ns),
                  .combine = Nanos(times.finished_ns - times.answered_ns),
                  .total = Nanos(times.finished_ns - times.started_ns)};
  for (const int ffn : SetBits(times.ranks & low_bits(ffn_ranks))) {
    const auto pair = std::bit_cast<PairTimes>(pairs[ffn].load());
    timings.pairs.push_back({ffn, Nanos(pair.wire_ns), Nanos(pair.queue.ns()), Nanos(pair.compute.ns())});
  }
  return timings;
}

}  // namespace

std::atomic<uint64_t>* log_of(const Rank& rank, int stage) {
  return rank.control().log() + stage * stage_log(rank.group()).words();
}

LogEntry::LogEntry(const Rank& rank, int stage)
    : head_(log_of(rank, stage)),
      entry_(head_ + stage_log(rank.group()).entry(head_[StageLog::kExchanges].load(std::memory_order_relaxed))) {}

void LogEntry::finish(const ExchangeTimes& times, uint64_t request_bytes, uint64_t reply_bytes) const {
  for (size_t i = 0; const uint64_t word : std::bit_cast<ExchangeWords>(times)) {
    entry_[i++].store(word, std::memory_order_release);
  }
  add_to(head_[StageLog::kRequestBytes], request_bytes);
  add_to(head_[StageLog::kReplyBytes], reply_bytes);
  add_to(head_[StageLog::kExchanges], 1);
}

Timings read_timings(const Rank& rank, const Handle& handle) {
  if (handle.incarnation != rank.incarnation()) throw InvalidArgument("the handle belongs to another rank");
  rank.check_stage(handle.stage);
  const std::atomic<uint64_t>* head = log_of(rank, handle.stage);
  const auto is_intact = [&](uint64_t exchange) { return head[StageLog::kExchanges] - exchange < StageLog::kEntries; };
  for (uint64_t exchange = head[StageLog::kExchanges]; exchange-- != 0 && is_intact(exchange);) {
    const std::atomic<uint64_t>* entry = head + stage_log(rank.group()).entry(exchange);
    ExchangeWords words;
    std::copy_n(entry, words.size(), words.begin());
    const auto times = std::bit_cast<ExchangeTimes>(words);
    if (times.request != handle.sequence) continue;
    Timings timings = timings_of(times, entry + words.size(), rank.peers());
    if (is_intact(exchange)) return timings;
  }
  throw InvalidArgument("{} has no timings: it is not among the last {} that the stage has finished",
                        RequestName{handle.stage, handle.layer}.text(), StageLog::kEntries - 1);
}

}  // namespace afdlink
