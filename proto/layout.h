// Where the bytes of a routed exchange lie in a block. It stands alone, so that any kernel back end can include it.
//
// Request: Route[tokens][topk], then one row per token: its values, then its scales if quantised.
// Reply:   one row of `hidden` values for each token that had a route to the replying rank, in token order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "afdlink/proto/plan.h"

namespace afdlink {

enum class Float : uint8_t { kBfloat16, kFloat16, kFloat32 };
enum class Wire : uint8_t { kUnchanged, kFp8E4m3, kFp8Ue8m0, kFp8Fnuz, kInt8, kMxfp8, kMxfp4, kNvfp4 };

inline constexpr int kMaxAttentionRanks = 256;
inline constexpr int kMaxStages = 16;
inline constexpr int kMaxFfnRanks = 64;  // A set of them is one 64-bit mask.
inline constexpr int kMaxTopk = 64;
inline constexpr uint64_t kCacheLine = 64;
inline constexpr uint64_t kScaleGroup = 128;  // Values per fp8 scale.

// One of a token's experts, as the rank that serves it knows it.
struct Route {
  static constexpr uint16_t kNobody = 0xffff;

  uint16_t ffn_rank = kNobody;
  uint16_t local_expert = 0;
  float weight = 0;

  constexpr uint64_t mask() const { return ffn_rank < kMaxFfnRanks ? uint64_t{1} << ffn_rank : 0; }
};
static_assert(sizeof(Route) == 8);

constexpr uint64_t size_of(Float type) { return type == Float::kFloat32 ? 4 : 2; }
constexpr uint64_t whole_lines(uint64_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine; }

struct WireFormat {
  uint32_t value_bits;
  uint32_t scale_group;  // Values per scale. Zero is the whole row.
  uint32_t scale_size;
  uint32_t unit_scales;  // Four bytes of scales that stand for one.
  bool fused;            // pack can quantise to it. The others come quantised already.
};

constexpr WireFormat format_of(Wire wire) {
  constexpr uint32_t kFloatOne = 0x3f800000, kE8m0Ones = 0x7f7f7f7f, kE4m3Ones = 0x38383838;
  switch (wire) {
    case Wire::kFp8E4m3:
    case Wire::kFp8Fnuz:
      return {8, kScaleGroup, 4, kFloatOne, true};
    case Wire::kFp8Ue8m0:
      return {8, kScaleGroup, 1, kE8m0Ones, true};
    case Wire::kInt8:
      return {8, 0, 4, kFloatOne, true};
    case Wire::kMxfp8:
      return {8, 32, 1, kE8m0Ones, false};
    case Wire::kMxfp4:
      return {4, 32, 1, kE8m0Ones, false};
    case Wire::kNvfp4:
      return {4, 16, 1, kE4m3Ones, false};
    default:
      return {};
  }
}

struct RoutedLayout {
  uint64_t hidden = 0;
  uint64_t topk = 0;
  Float dtype = Float::kBfloat16;
  Wire wire = Wire::kUnchanged;

  constexpr WireFormat format() const { return format_of(wire); }
  constexpr bool quantised() const { return wire != Wire::kUnchanged; }
  // An input, expert output, reply or result row.
  constexpr uint64_t plain_row_bytes() const { return hidden * size_of(dtype); }
  constexpr uint64_t value_bytes() const { return quantised() ? hidden * format().value_bits / 8 : plain_row_bytes(); }
  constexpr uint64_t scale_count() const {
    if (format().scale_group == kScaleGroup) return (hidden + kScaleGroup - 1) / kScaleGroup;
    return format().scale_group == 32 ? hidden / 32 : format().scale_group == 16 ? hidden / 16 : quantised();
  }
  // UE8M0 scales fill whole int32s.
  constexpr uint64_t scale_bytes() const {
    return wire == Wire::kFp8Ue8m0 ? (scale_count() + 3) / 4 * 4 : scale_count() * format().scale_size;
  }
  constexpr uint64_t scales_offset() const { return (value_bytes() + 3) / 4 * 4; }  // Within a row.
  constexpr uint64_t row_stride() const { return whole_lines(scales_offset() + scale_bytes()); }
  constexpr uint64_t rows_offset(uint64_t tokens) const { return whole_lines(tokens * topk * sizeof(Route)); }
  constexpr uint64_t request_bytes(uint64_t tokens) const { return rows_offset(tokens) + tokens * row_stride(); }
  constexpr uint64_t reply_bytes(uint64_t rows) const { return rows * plain_row_bytes(); }
  constexpr afdlink_row_format row_format() const {
    return {value_bytes(), scales_offset(), scale_bytes(), row_stride(), plain_row_bytes()};
  }
};

// ---- Reduce groups. Their sum has a row for each token that had a route to any member, in token order.

using ReduceGroups = std::array<uint64_t, kMaxFfnRanks>;

constexpr uint32_t size_of_set(uint64_t ranks) { return __builtin_popcountll(ranks); }

// The member that sums the replies to one sender, as a mask. Dealing the senders out spreads them over the NICs.
constexpr uint64_t summer_of(uint64_t members, uint32_t sender) {
  for (uint32_t skipped = sender % size_of_set(members); skipped != 0; --skipped) members &= members - 1;
  return members & -members;
}

// Whether a member's reply to this sender is left to another, which has the request too.
constexpr bool is_left_to_summer(uint64_t members, int ffn, uint32_t sender, uint64_t readers) {
  return (summer_of(members, sender) & readers & ~(uint64_t{1} << ffn)) != 0;
}

// ---- How an FFN rank's batch is laid out

enum class Layout : uint8_t {
  kContiguous,  // Expert after expert.
  kMasked,      // Each expert has room for every token.
  kTokens,      // A row per token, which is answered already reduced.
};

struct Arrangement {
  Layout layout = Layout::kContiguous;
  uint32_t align = 1;  // Each expert's rows are padded to a multiple of this; in the tokens layout, the batch's.
  bool column_major_scales = false;

  constexpr uint64_t padded(uint64_t rows) const { return (rows + align - 1) / align * align; }

  // The most rows that `tokens` tokens can make on an FFN rank.
  constexpr uint64_t capacity(uint64_t tokens, uint64_t topk, uint64_t local_experts) const {
    if (layout == Layout::kMasked) return local_experts * padded(tokens);
    if (layout == Layout::kTokens) return local_experts == 0 ? 0 : padded(tokens);
    return padded(tokens * (topk < local_experts ? topk : local_experts) + local_experts * (align - 1));
  }
};

// Where permute puts a batch. It leaves out what is null.
struct RowTargets {
  std::byte* tokens;
  std::byte* scales;
  int32_t* m_indices;
  int32_t* topk_ids;
  float* topk_weights;
  uint64_t scale_stride;  // Not zero if the scales are column-major, in slabs of `slab_rows` rows.
  uint64_t slab_rows;

  // A row's first four bytes of column-major scales. The next are `scale_stride` further on.
  constexpr uint64_t first_scale_word(uint32_t row, uint64_t words) const {
    const auto slab = static_cast<uint32_t>(slab_rows);
    return row / slab * words * scale_stride + row % slab;
  }
};

}  // namespace afdlink
