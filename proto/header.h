// A block's header. Like layout.h it stands alone, because a GPU reads and writes headers itself.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "afdlink/proto/layout.h"
#include "afdlink/proto/timing.h"

namespace afdlink {

enum class Kind : uint8_t {
  kNone,     // Nothing to serve: never written, or given up by its sender.
  kRouted,   // See layout.h. A sum's detail is the PairTimes of its other contributors.
  kDense,    // See dense.h.
  kFailure,  // A reply whose detail is the reason.
};

struct HeaderFields {
  // These two name a request. A reply repeats them, and counts only if both match.
  uint64_t sequence = 0;
  uint64_t incarnation = 0;
  // A request's readers (in a mirror, those whose rows it holds), or a reply's contributors: a mask of FFN ranks.
  uint64_t ranks = 0;
  int64_t posted_ns = 0;  // When it appeared on this node. Zero from a GPU, which has another clock.
  PairTimes times;
  int32_t layer = 0;
  uint32_t count = 0;  // Tokens, reply rows, tensors, or bytes of the reason.
  uint64_t payload_bytes : 46 = 0;
  uint64_t mirrored : 1 = 0;  // It came over a link.
  uint64_t offered : 1 = 0;   // A reply that need not travel if its reduce group's sum does.
  Kind kind : 8 = Kind::kNone;
  uint64_t detail_words : 8 = 0;
};

// Names a request in one word.
constexpr uint64_t ticket(const HeaderFields& header) { return header.incarnation + header.sequence; }

// Whether a reply with other contributors than `ffn` is well formed: it is from the member that sums for this sender,
// and has those that have rows, and no more.
constexpr bool is_sum_of(const HeaderFields& reply, int ffn, uint64_t members, uint64_t with_rows, int sender) {
  const uint64_t own = uint64_t{1} << ffn;
  return reply.kind == Kind::kRouted && summer_of(members, sender) == own &&
         reply.ranks == ((members & with_rows) | own) && reply.detail_words == size_of_set(reply.ranks) - 1;
}

struct Header : HeaderFields {
  static constexpr size_t kFixedWords = sizeof(HeaderFields) / 8;
  static constexpr size_t kMaxDetailWords = 72;

  std::array<uint64_t, kMaxDetailWords> detail;  // Only `detail_words` of it are set, copied or sent.

  constexpr size_t used_words() const { return kFixedWords + detail_words; }
};
static_assert(std::is_trivially_copyable_v<Header> && sizeof(HeaderFields) == 56 && sizeof(Header) == 632);

// Where things lie in a HeaderSlot (see block.h), in 64-bit words. The sequence lock is word zero.
struct SlotWords {
  static constexpr size_t kHeader = 1;
  static constexpr size_t kDetail = kHeader + Header::kFixedWords;
  static constexpr size_t kClosed = 80;
  static constexpr size_t kTaken = 81;
  static constexpr size_t kAnswered = 82;
  static constexpr size_t kSumming = 83;
  static constexpr size_t kSize = 96;
};

}  // namespace afdlink
