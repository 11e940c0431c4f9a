// The row arithmetic in plain loops. Every back end must match it bit for bit.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "afdlink/kernels/numbers.h"

namespace afdlink::kernels::reference {

inline void widen(Float type, const void* row, std::span<float> values) {
  with_float(type, [&]<Float Type>() {
    for (size_t i = 0; i < values.size(); ++i) values[i] = load<Type>(row, i);
  });
}

inline void narrow(Float type, std::span<const float> values, void* row) {
  with_float(type, [&]<Float Type>() {
    for (size_t i = 0; i < values.size(); ++i) store<Type>(values[i], row, i);
  });
}

// sum += weight * row
inline void accumulate(Float type, const void* row, float weight, std::span<float> sum) {
  with_float(type, [&]<Float Type>() {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * load<Type>(row, i);
  });
}

inline void quantise(std::span<const float> row, uint8_t* values, float* scales) {
  for (size_t start = 0; start < row.size(); start += kScaleGroup) {
    const std::span<const float> group = row.subspan(start, std::min(kScaleGroup, row.size() - start));
    if (!std::ranges::all_of(group, [](float value) { return std::isfinite(value); })) {
      *scales++ = float_of(kNanBits);
      values = std::fill_n(values, group.size(), kFp8Nan);
      continue;
    }
    float largest = 0;
    for (const float value : group) largest = std::max(largest, std::abs(value));
    const Fp8Scale scale(largest);
    *scales++ = scale.scale;
    for (const float value : group) *values++ = to_fp8(value * scale.factor);
  }
}

inline void dequantise(const uint8_t* values, const float* scales, std::span<float> row) {
  for (size_t start = 0; start < row.size(); start += kScaleGroup) {
    const float scale = *scales++;
    for (size_t i = start, end = std::min(start + kScaleGroup, row.size()); i < end; ++i)
      row[i] = from_fp8(values[i]) * scale;
  }
}

}  // namespace afdlink::kernels::reference
