#include "afdlink/kernels/cpu/rows.h"

#include <algorithm>
#include <array>

#include "afdlink/kernels/numbers.h"

// Highway compiles this file once per target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "afdlink/kernels/cpu/rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace afdlink::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kF32;
constexpr hn::RebindToUnsigned<decltype(kF32)> kU32;
constexpr hn::RebindToSigned<decltype(kF32)> kI32;
constexpr hn::Rebind<uint16_t, decltype(kF32)> kU16;
constexpr hn::Rebind<uint8_t, decltype(kF32)> kU8;
using Floats = hn::Vec<decltype(kF32)>;
using Words = hn::Vec<decltype(kU32)>;

// Highway's own float16 conversions round and overflow as IEEE 754 says only where they are the F16C instructions.
constexpr bool kHardwareFloat16 = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

HWY_INLINE Words splat(uint32_t bits) { return hn::Set(kU32, bits); }
HWY_INLINE Words words(Floats values) { return hn::BitCast(kU32, values); }
HWY_INLINE Floats floats(Words bits) { return hn::BitCast(kF32, bits); }

HWY_INLINE Floats canonical(Floats values) {
  return hn::IfThenElse(hn::Eq(values, values), values, floats(splat(kNanBits)));
}

template <Float Type>
HWY_INLINE Floats load_vector(const std::byte* at) {
  if constexpr (Type == Float::kFloat32) {
    return hn::LoadU(kF32, reinterpret_cast<const float*>(at));
  } else if constexpr (Type == Float::kBfloat16) {
    return floats(hn::ShiftLeft<16>(hn::PromoteTo(kU32, hn::LoadU(kU16, reinterpret_cast<const uint16_t*>(at)))));
  } else if constexpr (kHardwareFloat16) {
    const hn::Rebind<hwy::float16_t, decltype(kF32)> f16;
    return hn::PromoteTo(kF32, hn::LoadU(f16, reinterpret_cast<const hwy::float16_t*>(at)));
  } else {
    std::array<float, 16> lanes;
    for (size_t i = 0; i < hn::Lanes(kF32); ++i) lanes[i] = load<Type>(at, i);
    return hn::LoadU(kF32, lanes.data());
  }
}

template <Float Type>
HWY_INLINE void store_vector(Floats values, std::byte* at) {
  if constexpr (Type == Float::kFloat32) {
    hn::StoreU(canonical(values), kF32, reinterpret_cast<float*>(at));
  } else if constexpr (Type == Float::kFloat16 && kHardwareFloat16) {
    const hn::Rebind<hwy::float16_t, decltype(kF32)> f16;
    hn::StoreU(hn::DemoteTo(f16, canonical(values)), f16, reinterpret_cast<hwy::float16_t*>(at));
  } else {
    std::array<float, 16> lanes;
    hn::StoreU(values, kF32, lanes.data());
    for (size_t i = 0; i < hn::Lanes(kF32); ++i) store<Type>(lanes[i], at, i);
  }
}

// to_bfloat16, with the result in the high half and leftovers in the low half.
HWY_INLINE Words round_to_bfloat16(Floats values) {
  const Words bits = words(canonical(values));
  return hn::Add(hn::Add(bits, splat(0x7fff)), hn::And(hn::ShiftRight<16>(bits), splat(1)));
}

// Two vectors' worth of consecutive values. For bfloat16 they are split into even and odd ones, which needs no shuffle.
template <Float Type>
HWY_INLINE void load_pair(const std::byte* at, Floats& first, Floats& second) {
  if constexpr (Type == Float::kBfloat16) {
    const Words both = hn::LoadU(kU32, reinterpret_cast<const uint32_t*>(at));
    first = floats(hn::ShiftLeft<16>(both));
    second = floats(hn::And(both, splat(0xffff0000)));
  } else {
    first = load_vector<Type>(at);
    second = load_vector<Type>(at + hn::Lanes(kF32) * size_of(Type));
  }
}

template <Float Type>
HWY_INLINE void store_pair(Floats first, Floats second, std::byte* at) {
  if constexpr (Type == Float::kBfloat16) {
    const Words both =
        hn::OrAnd(hn::ShiftRight<16>(round_to_bfloat16(first)), round_to_bfloat16(second), splat(0xffff0000));
    hn::StoreU(both, kU32, reinterpret_cast<uint32_t*>(at));
  } else {
    store_vector<Type>(first, at);
    store_vector<Type>(second, at + hn::Lanes(kF32) * size_of(Type));
  }
}

// to_fp8, with the result in the low byte and leftovers above it.
HWY_INLINE Words round_to_fp8(Floats values) {
  const Words bits = words(values);
  const Words exponent = hn::Max(hn::And(bits, splat(kInfinityBits)), splat(E4m3::kSmallestNormal));
  const Words sum = words(hn::Add(hn::Abs(values), floats(hn::Add(exponent, splat(E4m3::kShift << 23)))));
  const Words code = hn::Add(sum, hn::ShiftRight<E4m3::kShift>(hn::Sub(exponent, splat(E4m3::kSmallestNormal))));
  return hn::OrAnd(code, hn::ShiftRight<24>(bits), splat(0x80));
}

template <Float Type>
HWY_INLINE float quantise_group(const std::byte* HWY_RESTRICT group, uint8_t* HWY_RESTRICT values) {
  // As integers, the magnitudes of infinities and NaNs are the largest.
  auto largest = hn::Zero(kI32);
  for (size_t i = 0; i < kScaleGroup; i += hn::Lanes(kF32)) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(load_vector<Type>(group + i * size_of(Type)))));
  }
  const auto largest_bits = static_cast<uint32_t>(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
  if (HWY_UNLIKELY(largest_bits >= kInfinityBits)) {
    std::fill_n(values, kScaleGroup, kFp8Nan);
    return float_of(kNanBits);
  }
  const Fp8Scale scale(float_of(largest_bits));
  const Floats factor = hn::Set(kF32, scale.factor);
  for (size_t i = 0; i < kScaleGroup; i += hn::Lanes(kF32)) {
    const Words codes = round_to_fp8(hn::Mul(load_vector<Type>(group + i * size_of(Type)), factor));
    hn::StoreU(hn::TruncateTo(kU8, codes), kU8, values + i);
  }
  return scale.scale;
}

template <Float Type>
void quantise_row_of(const std::byte* row, uint64_t hidden, uint8_t* values, float* scales) {
  const uint64_t whole = hidden - hidden % kScaleGroup;
  for (uint64_t i = 0; i < whole; i += kScaleGroup) *scales++ = quantise_group<Type>(row + i * size_of(Type), values + i);
  if (whole == hidden) return;
  // Zeros do not change a short group's scale.
  std::array<std::byte, kScaleGroup * size_of(Type)> padded{};
  std::array<uint8_t, kScaleGroup> codes;
  std::copy_n(row + whole * size_of(Type), (hidden - whole) * size_of(Type), padded.data());
  *scales = quantise_group<Type>(padded.data(), codes.data());
  std::copy_n(codes.data(), hidden - whole, values + whole);
}

template <Float Type>
void sum_rows_of(std::span<const Term> terms, uint64_t hidden, std::byte* HWY_RESTRICT out) {
  const uint64_t pair = 2 * hn::Lanes(kF32);
  uint64_t i = 0;
  for (; i + 2 * pair <= hidden; i += 2 * pair) {
    const uint64_t low = i * size_of(Type);
    const uint64_t high = (i + pair) * size_of(Type);
    Floats sum0 = hn::Zero(kF32), sum1 = sum0, sum2 = sum0, sum3 = sum0;
    for (const Term& term : terms) {
      const Floats weight = hn::Set(kF32, term.weight);
      Floats value0, value1, value2, value3;
      load_pair<Type>(term.row + low, value0, value1);
      load_pair<Type>(term.row + high, value2, value3);
      sum0 = hn::Add(sum0, hn::Mul(weight, value0));
      sum1 = hn::Add(sum1, hn::Mul(weight, value1));
      sum2 = hn::Add(sum2, hn::Mul(weight, value2));
      sum3 = hn::Add(sum3, hn::Mul(weight, value3));
    }
    store_pair<Type>(sum0, sum1, out + low);
    store_pair<Type>(sum2, sum3, out + high);
  }
  for (; i < hidden; ++i) {
    float sum = 0;
    for (const Term& term : terms) sum += term.weight * load<Type>(term.row, i);
    store<Type>(sum, out, i);
  }
}

void quantise_row(Float type, const std::byte* row, uint64_t hidden, uint8_t* values, float* scales) {
  if (type == Float::kBfloat16) return quantise_row_of<Float::kBfloat16>(row, hidden, values, scales);
  if (type == Float::kFloat16) return quantise_row_of<Float::kFloat16>(row, hidden, values, scales);
  quantise_row_of<Float::kFloat32>(row, hidden, values, scales);
}

void sum_rows(Float type, std::span<const Term> terms, uint64_t hidden, std::byte* out) {
  if (type == Float::kBfloat16) return sum_rows_of<Float::kBfloat16>(terms, hidden, out);
  if (type == Float::kFloat16) return sum_rows_of<Float::kFloat16>(terms, hidden, out);
  sum_rows_of<Float::kFloat32>(terms, hidden, out);
}

}  // namespace
}  // namespace afdlink::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace afdlink::kernels {

HWY_EXPORT(quantise_row);
HWY_EXPORT(sum_rows);

void quantise_row(Float type, const std::byte* row, uint64_t hidden, uint8_t* values, float* scales) {
  HWY_DYNAMIC_DISPATCH(quantise_row)(type, row, hidden, values, scales);
}

void sum_rows(Float type, std::span<const Term> terms, uint64_t hidden, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(sum_rows)(type, terms, hidden, out);
}

}  // namespace afdlink::kernels
#endif
