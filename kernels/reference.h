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

inline void quantise(std::span<const float> row, uint8_t* values, void* scales, Wire wire = Wire::kFp8E4m3) {
  const RoutedLayout layout{.hidden = row.size(), .wire = wire};
  const WireFormat format = layout.format();
  const size_t step = format.scale_group == 0 ? row.size() : format.scale_group;
  std::memset(scales, 0x7f, layout.scale_bytes());
  for (size_t start = 0; start < row.size(); start += step) {
    const std::span<const float> group = row.subspan(start, std::min(step, row.size() - start));
    uint32_t largest = 0;
    for (const float value : group) largest = std::max(largest, bits_of(std::abs(value)));
    const Scaling scaling(wire, largest);
    std::memcpy(static_cast<char*>(scales) + start / step * format.scale_size, &scaling.stored, format.scale_size);
    for (const float value : group) *values++ = scaling.finite ? encode(wire, value * scaling.factor) : nan_code(wire);
  }
}

// Of fp8_e4m3.
inline void dequantise(const uint8_t* values, const float* scales, std::span<float> row) {
  for (size_t start = 0; start < row.size(); start += kScaleGroup) {
    const float scale = *scales++;
    for (size_t i = start, end = std::min(start + kScaleGroup, row.size()); i < end; ++i)
      row[i] = from_fp8(values[i]) * scale;
  }
}

}  // namespace afdlink::kernels::reference
