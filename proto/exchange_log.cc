#include "afdlink/proto/exchange_log.h"

#include <algorithm>

#include "afdlink/base/bits.h"
#include "afdlink/base/error.h"

namespace afdlink {
namespace {

using ExchangeWords = std::array<uint64_t, StageLog::kExchangeWords>;

// Returns whether it makes sense.
bool check_times(LoggedExchange& exchange) {
  constexpr int64_t kLatestNs = int64_t{1} << 62;  // A GPU's clock may count from 1970.
  constexpr int64_t kLongestNs = int64_t{1} << 47;
  const ExchangeTimes& times = exchange.times;
  const std::array order{int64_t{0},        times.started_ns,  times.posted_ns,
                         times.answered_ns, times.finished_ns, kLatestNs};
  if (!std::ranges::is_sorted(order) || times.finished_ns - times.started_ns > kLongestNs) return false;
  // Two clocks that drift can leave a short time in transit below zero, where it wraps.
  for (const int ffn : SetBits(times.ranks)) {
    if (exchange.pairs[ffn].wire_ns > times.answered_ns - times.started_ns) exchange.pairs[ffn].wire_ns = 0;
  }
  return true;
}

}  // namespace

int64_t LoggedExchange::ready_ns() const {
  int64_t longest = 0;
  for (const int ffn : SetBits(times.ranks))
    longest = std::max(longest, pairs[ffn].wire_ns + pairs[ffn].queue.ns() + pairs[ffn].compute.ns());
  return std::min(times.posted_ns + longest, times.answered_ns);
}

StageLogReader::StageLogReader(const std::atomic<uint64_t>* words, StageLog log, int stage)
    : words_(words + stage * log.words()), log_(log), stage_(stage), next_(totals().exchanges) {}

StageTotals StageLogReader::totals() const {
  return {words_[StageLog::kExchanges].load(), words_[StageLog::kRequestBytes].load(),
          words_[StageLog::kReplyBytes].load()};
}

uint64_t StageLogReader::read(std::vector<LoggedExchange>& exchanges) {
  const uint64_t end = words_[StageLog::kExchanges].load();
  // The oldest entry of a full ring is the one that the rank writes next.
  constexpr uint64_t kSafe = StageLog::kEntries - 1;
  const uint64_t fresh = end - std::min(next_, end);
  uint64_t missed = fresh - std::min(fresh, kSafe);
  unbroken_ = unbroken_ && missed == 0 && end >= next_;
  for (uint64_t index = end - std::min(fresh, kSafe); index != end; ++index) {
    const std::atomic<uint64_t>* entry = words_ + log_.entry(index);
    ExchangeWords copy;
    for (uint64_t& word : copy) word = (entry++)->load();
    LoggedExchange& exchange =
        exchanges.emplace_back(LoggedExchange{stage_, unbroken_, std::bit_cast<ExchangeTimes>(copy)});
    exchange.times.ranks &= low_bits(static_cast<int>(log_.ffn_ranks));
    for (const int ffn : SetBits(exchange.times.ranks))
      exchange.pairs[ffn] = std::bit_cast<PairTimes>(entry[ffn].load());
    unbroken_ = words_[StageLog::kExchanges].load() - index <= kSafe && check_times(exchange);
    if (unbroken_) continue;
    exchanges.pop_back();
    ++missed;
  }
  next_ = end;
  return missed;
}

void append_words(const LoggedExchange& exchange, std::vector<uint64_t>& words) {
  words.push_back(exchange.stage);
  std::ranges::copy(std::bit_cast<ExchangeWords>(exchange.times), std::back_inserter(words));
  for (const int ffn : SetBits(exchange.times.ranks)) words.push_back(std::bit_cast<uint64_t>(exchange.pairs[ffn]));
}

LoggedExchange take_exchange(std::span<const uint64_t>& words) {
  const auto take = [&] {
    if (words.empty()) throw InvalidArgument("a traced exchange is cut short");
    return std::exchange(words, words.subspan(1)).front();
  };
  const uint64_t stage = take();
  ExchangeWords copy;
  std::ranges::generate(copy, take);
  LoggedExchange exchange{.stage = static_cast<int>(stage), .times = std::bit_cast<ExchangeTimes>(copy)};
  for (const int ffn : SetBits(exchange.times.ranks)) exchange.pairs[ffn] = std::bit_cast<PairTimes>(take());
  if (stage >= kMaxStages || !check_times(exchange)) throw InvalidArgument("a traced exchange makes no sense");
  return exchange;
}

}  // namespace afdlink
