// The conversions of numbers.h on vectors. Highway includes this once per target, hence the guard that toggles.
#if defined(AFDLINK_KERNELS_CPU_VECTORS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AFDLINK_KERNELS_CPU_VECTORS_H
#undef AFDLINK_KERNELS_CPU_VECTORS_H
#else
#define AFDLINK_KERNELS_CPU_VECTORS_H
#endif

#include <hwy/highway.h>

#include <array>

#include "afdlink/kernels/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace afdlink::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr size_t kMostLanes = 16;
inline constexpr hn::CappedTag<float, kMostLanes> kF32;
inline constexpr hn::RebindToUnsigned<decltype(kF32)> kU32;
inline constexpr hn::RebindToSigned<decltype(kF32)> kI32;
inline constexpr hn::Rebind<hwy::float16_t, decltype(kF32)> kF16;
using Floats = hn::Vec<decltype(kF32)>;
using Words = hn::Vec<decltype(kU32)>;

// Highway's own float16 conversions round and overflow as IEEE 754 says only where they are the F16C instructions.
inline constexpr bool kHardwareFloat16 = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

// Two vectors' worth of values: the even and the odd ones for bfloat16, which takes no shuffle, and otherwise the two
// halves.
struct Pair {
  Floats first;
  Floats second;
};

HWY_INLINE size_t pair_values() { return 2 * hn::Lanes(kF32); }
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
  } else if constexpr (Type == Float::kFloat16 && kHardwareFloat16) {
    return hn::PromoteTo(kF32, hn::LoadU(kF16, reinterpret_cast<const hwy::float16_t*>(at)));
  } else {
    std::array<float, kMostLanes> lanes;
    for (size_t i = 0; i < hn::Lanes(kF32); ++i) lanes[i] = load<Type>(at, i);
    return hn::LoadU(kF32, lanes.data());
  }
}

template <Float Type>
HWY_INLINE void store_vector(Floats values, std::byte* at) {
  if constexpr (Type == Float::kFloat32) {
    hn::StoreU(canonical(values), kF32, reinterpret_cast<float*>(at));
  } else if constexpr (Type == Float::kFloat16 && kHardwareFloat16) {
    hn::StoreU(hn::DemoteTo(kF16, canonical(values)), kF16, reinterpret_cast<hwy::float16_t*>(at));
  } else {
    std::array<float, kMostLanes> lanes;
    hn::StoreU(values, kF32, lanes.data());
    for (size_t i = 0; i < hn::Lanes(kF32); ++i) store<Type>(lanes[i], at, i);
  }
}

template <Float Type>
HWY_INLINE Pair load_pair(const std::byte* at) {
  if constexpr (Type == Float::kBfloat16) {
    const Words both = hn::LoadU(kU32, reinterpret_cast<const uint32_t*>(at));
    return {floats(hn::ShiftLeft<16>(both)), floats(hn::And(both, splat(0xffff0000)))};
  } else {
    return {load_vector<Type>(at), load_vector<Type>(at + hn::Lanes(kF32) * size_of(Type))};
  }
}

// to_bfloat16 of values whose NaNs are canonical, as the even and the odd halves of words.
HWY_INLINE Words round_to_bfloat16(Pair values) {
#if HWY_TARGET == HWY_SCALAR
  return splat(to_bfloat16(hn::GetLane(values.first)) | uint32_t{to_bfloat16(hn::GetLane(values.second))} << 16);
#else
  const hn::Repartition<uint16_t, decltype(kF32)> u16;
  const auto halves = [&](Words bits) { return hn::BitCast(u16, bits); };
  const auto kept = hn::OddEven(halves(words(values.second)), halves(hn::ShiftRight<16>(words(values.first))));
  const auto rest = hn::OddEven(halves(hn::ShiftLeft<16>(words(values.second))), halves(words(values.first)));
  // The carry out of rest + 0x7fff + the lowest kept bit, which an average keeps.
  const auto bias = hn::OrAnd(hn::Set(u16, 0x7ffe), kept, hn::Set(u16, 1));
  return hn::BitCast(kU32, hn::Add(kept, hn::ShiftRight<15>(hn::AverageRound(rest, bias))));
#endif
}

template <Float Type, size_t Count>
HWY_INLINE void store_pairs(std::array<Pair, Count>& pairs, std::byte* at) {
  if constexpr (Type == Float::kBfloat16) {
    // A NaN anywhere shows in the sum, and that is quicker to ask than to mend each value.
    Floats any = hn::Add(pairs[0].first, pairs[0].second);
#pragma GCC unroll 4
    for (size_t i = 1; i < Count; ++i) any = hn::Add(any, hn::Add(pairs[i].first, pairs[i].second));
    if (HWY_UNLIKELY(!hn::AllTrue(kF32, hn::Eq(any, any)))) {
#pragma GCC unroll 4
      for (Pair& pair : pairs) pair = {canonical(pair.first), canonical(pair.second)};
    }
  }
#pragma GCC unroll 4
  for (const Pair& pair : pairs) {
    if constexpr (Type == Float::kBfloat16) {
      hn::StoreU(round_to_bfloat16(pair), kU32, reinterpret_cast<uint32_t*>(at));
    } else {
      store_vector<Type>(pair.first, at);
      store_vector<Type>(pair.second, at + hn::Lanes(kF32) * size_of(Type));
    }
    at += pair_values() * size_of(Type);
  }
}

// to_fp8(magnitudes * factor), with the result in the low byte and leftovers above it. As in SmallFloat::encode, adding
// a rounder leaves the significand in the low bits; this one also brings the offset that turns its exponent into the
// code's.
HWY_INLINE Words round_to_fp8(Floats magnitudes, Floats factor) {
  constexpr uint32_t kSmallestRounder = E4m3::kSmallestNormal + (E4m3::kShift << 23);
  constexpr float kRounder = float_of(bits_of(1 << E4m3::kShift) + (-(kSmallestRounder >> E4m3::kShift) & 0xff));
  const Floats scaled = hn::Mul(magnitudes, factor);
  const Floats power = floats(hn::Max(hn::And(words(scaled), splat(kInfinityBits)), splat(E4m3::kSmallestNormal)));
  const Words sum = words(hn::MulAdd(power, hn::Set(kF32, kRounder), scaled));  // The product is exact.
  return hn::Add(sum, hn::ShiftRight<E4m3::kShift>(sum));
}

// encode(Wire::kInt8, values * factor), with leftovers above the low byte.
HWY_INLINE Words round_to_int8(Floats values, Floats factor) {
  return words(hn::Add(hn::Mul(values, factor), hn::Set(kF32, kIntegerRounder)));
}

template <Wire Format, typename Bytes>
HWY_INLINE void store_codes(hn::Vec<Bytes> codes, Bytes bytes, uint8_t* at) {
  if constexpr (Format == Wire::kFp8Fnuz) codes = hn::IfThenZeroElse(hn::Eq(codes, hn::Set(bytes, 0x80)), codes);
  hn::StoreU(codes, bytes, at);
}

// Quantises two pairs' worth of values.
template <Float Type, Wire Format>
HWY_INLINE void quantise_two_pairs(const std::byte* at, Floats factor, uint8_t* codes) {
  constexpr bool kInt8 = Format == Wire::kInt8;  // Which rounds signed values; fp8 gets its sign afterwards.
#if HWY_TARGET != HWY_SCALAR
  if constexpr (Type == Float::kBfloat16) {
    const hn::Repartition<uint8_t, decltype(kF32)> u8;
    const hn::Repartition<uint16_t, decltype(kF32)> u16;
    std::array<hn::Vec<decltype(u8)>, 2> halves;
    for (size_t half = 0; half < 2; ++half) {
      const auto raw = hn::LoadU(u16, reinterpret_cast<const uint16_t*>(at) + half * pair_values());
      const Words values = hn::BitCast(kU32, kInt8 ? raw : hn::And(raw, hn::Set(u16, 0x7fff)));
      const Floats low = floats(hn::ShiftLeft<16>(values));
      const Floats high = floats(hn::And(values, splat(0xffff0000)));
      const Words even = kInt8 ? round_to_int8(low, factor) : round_to_fp8(low, factor);
      const Words odd = kInt8 ? round_to_int8(high, factor) : round_to_fp8(high, factor);
      const auto both = hn::OddEven(hn::BitCast(u16, hn::ShiftLeft<16>(odd)), hn::BitCast(u16, even));
      halves[half] = hn::BitCast(u8, kInt8 ? both : hn::OrAnd(both, hn::ShiftRight<8>(raw), hn::Set(u16, 0x80)));
    }
    return store_codes<Format>(hn::ConcatEven(u8, halves[1], halves[0]), u8, codes);
  }
#endif
  const hn::Rebind<uint8_t, decltype(kF32)> u8;
  for (size_t i = 0; i < 2 * pair_values(); i += hn::Lanes(kF32)) {
    const Floats values = load_vector<Type>(at + i * size_of(Type));
    const Words code =
        kInt8 ? round_to_int8(values, factor)
              : hn::OrAnd(round_to_fp8(hn::Abs(values), factor), hn::ShiftRight<24>(words(values)), splat(0x80));
    store_codes<Format>(hn::TruncateTo(u8, code), u8, codes + i);
  }
}

}  // namespace afdlink::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
