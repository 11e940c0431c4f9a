// How long the steps of an exchange took. Every span is read off one clock, so no clocks are synchronised. Like
// layout.h it stands alone, because a GPU records its own.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace afdlink {

// Up to an hour of nanoseconds, rounded down to twelve bits, so that a header's times fit the line that readers poll.
class ShortSpan {
 public:
  constexpr ShortSpan() = default;
  constexpr explicit ShortSpan(int64_t ns) {
    constexpr int64_t kLongest = (int64_t{1} << 42) - 1;
    const auto value = static_cast<float>(ns < 1 ? 0 : (ns < kLongest ? ns : kLongest) + kLead);
    bits_ = ns < 1 ? 0 : (std::bit_cast<uint32_t>(value) - kLeadBits) >> 12;
  }
  constexpr int64_t ns() const {
    return static_cast<int64_t>(std::bit_cast<float>((uint32_t{bits_} << 12) + kLeadBits)) - kLead;
  }

 private:
  // The bits are those of the float ns + kLead, counted from kLead's own.
  static constexpr int64_t kLead = 2048;
  static constexpr uint32_t kLeadBits = (127 + 11) << 23;

  uint16_t bits_ = 0;
};

// What a request gathers on its way to one FFN rank and back.
struct PairTimes {
  // Each server that sends the message subtracts its clock, and each that receives it adds its own. Once the reply is
  // back the clocks' offsets have cancelled, and the time in transit is left, modulo 2^32.
  uint32_t wire_ns = 0;
  ShortSpan queue;    // From its arrival until the FFN rank took it.
  ShortSpan compute;  // From then until its reply was published.
};
static_assert(sizeof(PairTimes) == 8);

// A reply that was summed has travelled with the sum.
constexpr PairTimes as_contributor(uint64_t own_times, const PairTimes& sum) {
  auto times = std::bit_cast<PairTimes>(own_times);
  times.wire_ns = sum.wire_ns;
  return times;
}

// One finished exchange. The times are on the attention rank's clock: its node's monotonic one, or its GPU's.
struct ExchangeTimes {
  int64_t started_ns = 0;   // Packing began.
  int64_t posted_ns = 0;    // The request was published.
  int64_t answered_ns = 0;  // The rank had seen every reply, and began to read them.
  int64_t finished_ns = 0;
  uint64_t request = 0;  // Its handle's sequence number.
  uint64_t ranks = 0;    // The FFN ranks that it has PairTimes for.
  int32_t layer = 0;
  uint32_t count = 0;  // Tokens, or tensors.
};

// One stage's totals since its rank attached.
struct StageTotals {
  uint64_t exchanges = 0;  // Written last.
  uint64_t request_bytes = 0;
  uint64_t reply_bytes = 0;
};

// An attention rank keeps a log for each stage in its control area, in 64-bit words: StageTotals, and then a ring in
// which exchange n, from zero, is an ExchangeTimes and a PairTimes per FFN rank. The rank never waits for a reader,
// who must therefore read `exchanges` again afterwards, and drop the entries that may have been overwritten.
struct StageLog {
  static constexpr uint64_t kEntries = 128;
  static constexpr uint64_t kExchanges = offsetof(StageTotals, exchanges) / 8;
  static constexpr uint64_t kRequestBytes = offsetof(StageTotals, request_bytes) / 8;
  static constexpr uint64_t kReplyBytes = offsetof(StageTotals, reply_bytes) / 8;
  static constexpr uint64_t kHeadWords = 16;
  static constexpr uint64_t kExchangeWords = sizeof(ExchangeTimes) / 8;

  uint64_t ffn_ranks = 0;

  constexpr uint64_t entry(uint64_t exchange) const {
    return kHeadWords + exchange % kEntries * (kExchangeWords + ffn_ranks);
  }
  constexpr uint64_t words() const { return kHeadWords + kEntries * (kExchangeWords + ffn_ranks); }
};

}  // namespace afdlink
