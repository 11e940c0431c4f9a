// Conversions of one value, which define the bits that every back end must produce. All round to nearest even, and
// every NaN that they produce is the same one, so that no result depends on which operand a processor propagates.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "afdlink/proto/layout.h"

namespace afdlink::kernels {

inline constexpr uint32_t kMagnitudeMask = 0x7fffffff;
inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr uint32_t kNanBits = 0x7fc00000;
inline constexpr uint8_t kFp8Nan = 0x7f;

constexpr uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

constexpr float canonical(float value) {
  return (bits_of(value) & kMagnitudeMask) > kInfinityBits ? float_of(kNanBits) : value;
}

constexpr float from_bfloat16(uint16_t bits) { return float_of(uint32_t{bits} << 16); }

constexpr uint16_t to_bfloat16(float value) {
  const uint32_t bits = bits_of(canonical(value));
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Encodes a finite magnitude in a small format. Adding a power of two whose last place is the format's spacing makes
// the processor round, subnormals included, and leaves the significand in the low bits of the sum.
template <int MantissaBits, int Bias>
struct SmallFloat {
  static constexpr int kShift = 23 - MantissaBits;
  static constexpr uint32_t kSmallestNormal = uint32_t{128 - Bias} << 23;

  static constexpr uint32_t encode(uint32_t magnitude) {
    const uint32_t exponent = magnitude < kSmallestNormal ? kSmallestNormal : magnitude & kInfinityBits;
    const uint32_t rounder = exponent + (uint32_t{kShift} << 23);
    return bits_of(float_of(magnitude) + float_of(rounder)) - rounder + ((exponent - kSmallestNormal) >> kShift);
  }

  static constexpr float decode(uint32_t code) {
    // A subnormal is decoded as if it had the leading one of the smallest normal, which is then taken off.
    const uint32_t implied = code >> MantissaBits == 0 ? kSmallestNormal : 0;
    const uint32_t rebias = kSmallestNormal - (implied == 0 ? 1U << 23 : 0);
    return float_of((code << kShift) + rebias) - float_of(implied);
  }
};
using Half = SmallFloat<10, 15>;
using E4m3 = SmallFloat<3, 7>;

constexpr float from_float16(uint16_t bits) {
  const uint32_t code = bits & 0x7fffU;
  const uint32_t magnitude = code >= 0x7c00 ? kInfinityBits | code << Half::kShift : bits_of(Half::decode(code));
  return float_of((bits & 0x8000U) << 16 | magnitude);
}

constexpr uint16_t to_float16(float value) {
  const uint32_t magnitude = bits_of(value) & kMagnitudeMask;
  if (magnitude > kInfinityBits) return 0x7e00;
  return (bits_of(value) >> 16 & 0x8000) | (magnitude >= bits_of(65520.0F) ? 0x7c00 : Half::encode(magnitude));
}

constexpr float from_fp8(uint8_t bits) {
  const uint32_t code = bits & 0x7fU;
  return float_of((bits & 0x80U) << 24 | (code == kFp8Nan ? kNanBits : bits_of(E4m3::decode(code))));
}

// For |value| < 464, which rounds to at most 448. A value times its group's Fp8Scale::factor always is.
constexpr uint8_t to_fp8(float value) {
  return (bits_of(value) >> 24 & 0x80) | E4m3::encode(bits_of(value) & kMagnitudeMask);
}

// How a group of finite values is quantised: q = to_fp8(x * factor), and x is about q * scale.
struct Fp8Scale {
  constexpr explicit Fp8Scale(float largest_magnitude)
      : factor(448.0F / floored(largest_magnitude)), scale(floored(largest_magnitude) * (1.0F / 448.0F)) {}
  static constexpr float floored(float magnitude) { return magnitude < 1e-4F ? 1e-4F : magnitude; }

  float factor;
  float scale;
};

// Element `index` of a row, which need not be aligned.
template <Float Type>
float load(const void* row, uint64_t index) {
  std::conditional_t<Type == Float::kFloat32, float, uint16_t> raw;
  std::memcpy(&raw, static_cast<const char*>(row) + index * sizeof raw, sizeof raw);
  if constexpr (Type == Float::kFloat32) {
    return raw;
  } else {
    return Type == Float::kBfloat16 ? from_bfloat16(raw) : from_float16(raw);
  }
}

template <Float Type>
void store(float value, void* row, uint64_t index) {
  std::conditional_t<Type == Float::kFloat32, float, uint16_t> raw;
  if constexpr (Type == Float::kFloat32) {
    raw = canonical(value);
  } else {
    raw = Type == Float::kBfloat16 ? to_bfloat16(value) : to_float16(value);
  }
  std::memcpy(static_cast<char*>(row) + index * sizeof raw, &raw, sizeof raw);
}

// Calls `function.template operator()<type>()`.
template <typename Function>
decltype(auto) with_float(Float type, Function&& function) {
  if (type == Float::kBfloat16) return function.template operator()<Float::kBfloat16>();
  if (type == Float::kFloat16) return function.template operator()<Float::kFloat16>();
  return function.template operator()<Float::kFloat32>();
}

}  // namespace afdlink::kernels
