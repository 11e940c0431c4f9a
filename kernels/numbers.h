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

// For |value| < 464, which rounds to at most 448. A value times its group's Scaling::factor always is.
constexpr uint8_t to_fp8(float value) {
  return (bits_of(value) >> 24 & 0x80) | E4m3::encode(bits_of(value) & kMagnitudeMask);
}

// Adding this to a value of at most 2^22 rounds it to an integer, which is then in the low bits of the sum.
inline constexpr float kIntegerRounder = 0x1.8p23F;

// How one group of values is quantised to a fused format: each becomes encode(wire, x * factor), and is about that
// times the scale. e4m3fnuz has the codes of e4m3fn at half the value, so it shares that format's factor.
struct Scaling {
  Scaling() = default;
  // `largest` is the bits of the group's largest magnitude, in which order infinities and NaNs come last.
  constexpr Scaling(Wire wire, uint32_t largest) : finite(largest < kInfinityBits) {
    const float floored = float_of(largest) < 1e-4F ? 1e-4F : float_of(largest);
    if (wire == Wire::kFp8Ue8m0) {
      const uint32_t exponent = (bits_of(floored * (1.0F / 448.0F)) + 0x7fffff) >> 23;  // Rounded up.
      factor = float_of((254 - exponent) << 23);
      stored = finite ? exponent : 0xff;
      return;
    }
    factor = (wire == Wire::kInt8 ? 127.0F : 448.0F) / floored;
    const float scale =
        wire == Wire::kInt8 ? floored / 127.0F : floored * (wire == Wire::kFp8Fnuz ? 1.0F / 224.0F : 1.0F / 448.0F);
    stored = finite ? bits_of(scale) : kNanBits;
  }

  bool finite = true;  // If not, every value becomes nan_code(wire).
  float factor = 0;
  uint32_t stored = 0;  // The scale as it travels: a float's bits, or a UE8M0 exponent.
};

constexpr uint8_t nan_code(Wire wire) { return wire == Wire::kInt8 ? 0 : wire == Wire::kFp8Fnuz ? 0x80 : kFp8Nan; }

constexpr uint8_t encode(Wire wire, float scaled) {
  if (wire == Wire::kInt8) return bits_of(scaled + kIntegerRounder);
  const uint8_t code = to_fp8(scaled);
  return wire == Wire::kFp8Fnuz && code == 0x80 ? 0 : code;  // It has no negative zero.
}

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
