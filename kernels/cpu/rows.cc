#include "afdlink/kernels/cpu/rows.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>

#include "afdlink/kernels/numbers.h"

// Highway compiles this file once per target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "afdlink/kernels/cpu/rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "afdlink/kernels/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace afdlink::kernels::HWY_NAMESPACE {
namespace {

// Results are gathered in a buffer this large and then copied out. Their target's cache lines are with the rank that
// read the block last; a long copy takes those over whole, where stores spread over a computation fetch them one by
// one.
constexpr uint64_t kStagingBytes = 16 << 10;
constexpr uint64_t kReadAhead = 1024;

// The library's memcpy: the compiler, knowing a bound on the size, would expand a slower one in place.
HWY_INLINE void copy_out(void* target, const void* source, size_t bytes) {
  asm("" : "+r"(bytes));
  std::memcpy(target, source, bytes);
}

// As integers, the magnitudes of infinities and NaNs are the largest.
template <Float Type>
HWY_INLINE uint32_t largest_magnitude(const std::byte* group, uint64_t count = kScaleGroup) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (Type == Float::kBfloat16) {
    const hn::Repartition<int16_t, decltype(kF32)> i16;
    auto halves = hn::Zero(i16);
    for (size_t i = 0; i < count; i += pair_values()) {
      halves =
          hn::Max(halves, hn::And(hn::LoadU(i16, reinterpret_cast<const int16_t*>(group) + i), hn::Set(i16, 0x7fff)));
    }
    const auto both = hn::BitCast(kI32, halves);
    return hn::GetLane(hn::MaxOfLanes(kI32, hn::Max(both, hn::ShiftLeft<16>(both)))) & 0xffff0000;
  }
#endif
  auto largest = hn::Zero(kI32);
  for (size_t i = 0; i < count; i += pair_values()) {
    const Pair values = load_pair<Type>(group + i * size_of(Type));
    largest =
        hn::Max(largest, hn::Max(hn::BitCast(kI32, hn::Abs(values.first)), hn::BitCast(kI32, hn::Abs(values.second))));
  }
  return hn::GetLane(hn::MaxOfLanes(kI32, largest));
}

template <Float Type, Wire Format>
HWY_INLINE void quantise_group(const std::byte* group, const Scaling& scaling, uint8_t* codes) {
  if (HWY_UNLIKELY(!scaling.finite)) {
    std::fill_n(codes, kScaleGroup, nan_code(Format));
    return;
  }
  for (size_t at = 0; at < kScaleGroup; at += 2 * pair_values()) {
    quantise_two_pairs<Type, Format>(group + at * size_of(Type), hn::Set(kF32, scaling.factor), codes + at);
  }
}

// All the factors come first: finding one is a long chain that would stall the conversion behind it.
template <Float Type, Wire Format>
void quantise_groups(const std::byte* HWY_RESTRICT row, uint64_t groups, uint8_t* HWY_RESTRICT values,
                     std::byte* scales, uint32_t row_largest) {
  constexpr uint64_t kGroupBytes = kScaleGroup * size_of(Type);
  constexpr uint64_t kAtOnce = 8;
  constexpr WireFormat kFormat = format_of(Format);
  std::array<Scaling, kAtOnce> scalings;
  if constexpr (kFormat.scale_group == 0) scalings.fill({Format, row_largest});
  for (uint64_t first = 0; first < groups; first += kAtOnce) {
    const uint64_t count = std::min(kAtOnce, groups - first);
    for (uint64_t i = 0; i < count && kFormat.scale_group != 0; ++i) {
      scalings[i] = {Format, largest_magnitude<Type>(row + (first + i) * kGroupBytes)};
      std::memcpy(scales + (first + i) * kFormat.scale_size, &scalings[i].stored, kFormat.scale_size);
    }
    for (uint64_t i = 0; i < count; ++i) {
      const std::byte* group = row + (first + i) * kGroupBytes;
      for (size_t at = 0; at < kGroupBytes; at += kCacheLine) hwy::Prefetch(group + kAtOnce * kGroupBytes + at);
      quantise_group<Type, Format>(group, scalings[i], values + (first + i) * kScaleGroup);
    }
  }
}

template <Float Type, Wire Format>
void quantise_row_of(const std::byte* row, uint64_t hidden, uint8_t* values, std::byte* scales) {
  constexpr WireFormat kFormat = format_of(Format);
  const uint64_t whole = hidden / kScaleGroup * kScaleGroup;
  std::array<std::byte, kScaleGroup * size_of(Type)> last;  // Zeros do not change a short group's scale.
  if (whole != hidden)
    std::fill(std::copy(row + whole * size_of(Type), row + hidden * size_of(Type), last.begin()), last.end(),
              std::byte{0});
  uint32_t largest = 0;
  if constexpr (kFormat.scale_group == 0) {
    largest = whole == 0 ? 0 : largest_magnitude<Type>(row, whole);
    if (whole != hidden) largest = std::max(largest, largest_magnitude<Type>(last.data()));
    const Scaling scaling(Format, largest);
    std::memcpy(scales, &scaling.stored, kFormat.scale_size);
  }

  alignas(kCacheLine) std::array<uint8_t, kStagingBytes> codes;
  std::array<std::byte, kStagingBytes / kScaleGroup * kFormat.scale_size> staged_scales;
  for (uint64_t first = 0; first < hidden; first += codes.size()) {
    const uint64_t count = std::min(codes.size(), hidden - first);
    const uint64_t groups = count / kScaleGroup;
    if constexpr (Format == Wire::kFp8Ue8m0) staged_scales.fill(std::byte{0x7f});
    quantise_groups<Type, Format>(row + first * size_of(Type), groups, codes.data(), staged_scales.data(), largest);
    if (count % kScaleGroup != 0) {
      quantise_groups<Type, Format>(last.data(), 1, &codes[groups * kScaleGroup],
                                    &staged_scales[groups * kFormat.scale_size], largest);
    }
    copy_out(values + first, codes.data(), count);
    if constexpr (kFormat.scale_group != 0) {
      copy_out(scales + first / kScaleGroup * kFormat.scale_size, staged_scales.data(),
               RoutedLayout{.hidden = count, .wire = Format}.scale_bytes());
    }
  }
}

template <Float Type>
void quantise_row_of(const RoutedLayout& layout, const std::byte* row, uint8_t* values, std::byte* scales) {
  if (layout.wire == Wire::kFp8E4m3) return quantise_row_of<Type, Wire::kFp8E4m3>(row, layout.hidden, values, scales);
  if (layout.wire == Wire::kFp8Ue8m0) return quantise_row_of<Type, Wire::kFp8Ue8m0>(row, layout.hidden, values, scales);
  if (layout.wire == Wire::kFp8Fnuz) return quantise_row_of<Type, Wire::kFp8Fnuz>(row, layout.hidden, values, scales);
  quantise_row_of<Type, Wire::kInt8>(row, layout.hidden, values, scales);
}

// Sums `Pairs` pairs at a time, from byte `at` of the rows for as long as they fit, and returns where it stopped.
// Taking a little from each row in turn keeps the most misses in flight.
template <Float Type, size_t Pairs>
HWY_INLINE uint64_t sum_pairs(float start, std::span<const Term> terms, uint64_t row_bytes, uint64_t at, uint64_t end,
                              std::byte* HWY_RESTRICT out) {
  const uint64_t pair_bytes = pair_values() * size_of(Type);
  for (; at + Pairs * pair_bytes <= end; at += Pairs * pair_bytes, out += Pairs * pair_bytes) {
    const bool wraps = at + kReadAhead >= row_bytes;
    const uint64_t ahead = at + kReadAhead - (wraps ? row_bytes : 0);
    const auto ahead_row = wraps ? &Term::next_row : &Term::row;
    std::array<Pair, Pairs> sums;
    sums.fill({hn::Set(kF32, start), hn::Set(kF32, start)});
#pragma GCC unroll 8  // A load instruction per row lets the processor's own prefetcher follow each.
    for (const Term& term : terms) {
      for (uint64_t line = 0; line < Pairs * pair_bytes; line += kCacheLine)
        hwy::Prefetch(term.*ahead_row + ahead + line);
      const Floats weight = hn::Set(kF32, term.weight);
#pragma GCC unroll 4
      for (size_t i = 0; i < Pairs; ++i) {
        const Pair values = load_pair<Type>(term.row + at + i * pair_bytes);
        sums[i] = {hn::Add(sums[i].first, hn::Mul(weight, values.first)),
                   hn::Add(sums[i].second, hn::Mul(weight, values.second))};
      }
    }
    store_pairs<Type>(sums, out);
  }
  return at;
}

// Sums bytes [first, end) of the rows.
template <Float Type>
void sum_range(float start, std::span<const Term> terms, uint64_t row_bytes, uint64_t first, uint64_t end,
               std::byte* HWY_RESTRICT out) {
  // Narrow vectors need several pairs to outweigh the work for each term.
  constexpr size_t kPairs = hn::MaxLanes(kF32) < kMostLanes ? 4 : 1;
  uint64_t at = sum_pairs<Type, kPairs>(start, terms, row_bytes, first, end, out);
  if constexpr (kPairs != 1) at = sum_pairs<Type, 1>(start, terms, row_bytes, at, end, out + (at - first));
  for (; at < end; at += size_of(Type)) {
    float sum = start;
    for (const Term& term : terms) sum += term.weight * load<Type>(term.row + at, 0);
    store<Type>(sum, out + (at - first), 0);
  }
}

template <Float Type>
void sum_rows_of(float start, std::span<const Term> terms, uint64_t hidden, std::byte* out) {
  alignas(kCacheLine) std::array<std::byte, kStagingBytes> staged;
  const uint64_t row_bytes = hidden * size_of(Type);
  for (uint64_t first = 0; first < row_bytes; first += staged.size()) {
    const uint64_t end = std::min(first + staged.size(), row_bytes);
    sum_range<Type>(start, terms, row_bytes, first, end, staged.data());
    copy_out(out + first, staged.data(), end - first);
  }
}

void quantise_row(const RoutedLayout& layout, const std::byte* row, uint8_t* values, std::byte* scales) {
  if (layout.dtype == Float::kBfloat16) return quantise_row_of<Float::kBfloat16>(layout, row, values, scales);
  if (layout.dtype == Float::kFloat16) return quantise_row_of<Float::kFloat16>(layout, row, values, scales);
  quantise_row_of<Float::kFloat32>(layout, row, values, scales);
}

void sum_rows(Float type, float start, std::span<const Term> terms, uint64_t hidden, std::byte* out) {
  if (type == Float::kBfloat16) return sum_rows_of<Float::kBfloat16>(start, terms, hidden, out);
  if (type == Float::kFloat16) return sum_rows_of<Float::kFloat16>(start, terms, hidden, out);
  sum_rows_of<Float::kFloat32>(start, terms, hidden, out);
}

void stream_row(const std::byte* row, uint64_t bytes, std::byte* target) {
  // Only whole cache lines are streamed.
  const uint64_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(target) % kCacheLine);
  const uint64_t end = bytes - (bytes - head) % kCacheLine;
  std::copy_n(row, head, target);
  for (uint64_t at = head; at < end; at += hn::Lanes(kU32) * sizeof(uint32_t)) {
    hn::Stream(hn::LoadU(kU32, reinterpret_cast<const uint32_t*>(row + at)), kU32,
               reinterpret_cast<uint32_t*>(target + at));
  }
  std::copy(row + end, row + bytes, target + end);
}

}  // namespace
}  // namespace afdlink::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace afdlink::kernels {

HWY_EXPORT(quantise_row);
HWY_EXPORT(sum_rows);
HWY_EXPORT(stream_row);

void quantise_row(const RoutedLayout& layout, const std::byte* row, uint8_t* values, std::byte* scales) {
  HWY_DYNAMIC_DISPATCH(quantise_row)(layout, row, values, scales);
}

void sum_rows(Float type, float start, std::span<const Term> terms, uint64_t hidden, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(sum_rows)(type, start, terms, hidden, out);
}

void stream_row(const std::byte* row, uint64_t bytes, std::byte* target) {
  HWY_DYNAMIC_DISPATCH(stream_row)(row, bytes, target);
}

void finish_streaming() { hwy::FlushStream(); }

}  // namespace afdlink::kernels
#endif
