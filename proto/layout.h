// Where the bytes of a routed exchange lie in a block. It stands alone, so that any kernel back end can include it.
//
// Request: Route[tokens][topk], then one row per token: its values, then its scales if quantised.
// Reply:   one row of `hidden` values for each token that had a route to the replying rank, in token order.
#pragma once

#include <cstdint>

namespace afdlink {

enum class Float : uint8_t { kBfloat16, kFloat16, kFloat32 };
enum class Wire : uint8_t { kUnchanged, kFp8E4m3 };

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
};
static_assert(sizeof(Route) == 8);

constexpr uint64_t size_of(Float type) { return type == Float::kFloat32 ? 4 : 2; }
constexpr uint64_t whole_lines(uint64_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine; }

struct RoutedLayout {
  uint64_t hidden = 0;
  uint64_t topk = 0;
  Float dtype = Float::kBfloat16;
  Wire wire = Wire::kUnchanged;

  constexpr bool quantised() const { return wire != Wire::kUnchanged; }
  // An input, expert output, reply or result row.
  constexpr uint64_t plain_row_bytes() const { return hidden * size_of(dtype); }
  constexpr uint64_t value_bytes() const { return quantised() ? hidden : plain_row_bytes(); }
  constexpr uint64_t scale_count() const { return quantised() ? (hidden + kScaleGroup - 1) / kScaleGroup : 0; }
  constexpr uint64_t scale_bytes() const { return scale_count() * sizeof(float); }
  constexpr uint64_t scales_offset() const { return (value_bytes() + 3) / 4 * 4; }  // Within a row.
  constexpr uint64_t row_stride() const { return whole_lines(scales_offset() + scale_bytes()); }
  constexpr uint64_t rows_offset(uint64_t tokens) const { return whole_lines(tokens * topk * sizeof(Route)); }
  constexpr uint64_t request_bytes(uint64_t tokens) const { return rows_offset(tokens) + tokens * row_stride(); }
  constexpr uint64_t reply_bytes(uint64_t rows) const { return rows * plain_row_bytes(); }
};

// The most rows that `tokens` tokens can make on an FFN rank, in the contiguous layout.
constexpr uint64_t contiguous_capacity(uint64_t tokens, uint64_t topk, uint64_t local_experts, uint64_t align) {
  const uint64_t rows = tokens * (topk < local_experts ? topk : local_experts) + local_experts * (align - 1);
  return (rows + align - 1) / align * align;
}

}  // namespace afdlink
