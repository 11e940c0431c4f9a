// Seeded inputs for the property tests of every back end.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "afdlink/kernels/reference.h"

namespace afdlink::test {

// Ordinary values at some scale, values that tie when they are rounded, or any bits at all.
inline std::vector<std::byte> random_row(std::mt19937_64& random, Float type, uint64_t hidden) {
  std::vector<std::byte> row(hidden * size_of(type));
  const uint64_t kind = random() % 4;
  const int exponent = static_cast<int>(random() % 60) - 40;
  std::vector<float> values(hidden);
  for (float& value : values) {
    const auto steps = static_cast<float>(static_cast<int>(random() % 57) - 28);
    value = kind == 0
                ? std::ldexp(steps, 4 - static_cast<int>(random() % 16))
                : std::ldexp(std::normal_distribution<float>()(random), exponent - static_cast<int>(random() % 20));
  }
  if (kind == 1) values[random() % hidden] = std::array{INFINITY, -INFINITY, NAN, -0.0F}[random() % 4];
  kernels::reference::narrow(type, values, row.data());
  if (kind == 2) std::ranges::generate(row, [&] { return static_cast<std::byte>(random()); });
  return row;
}

// Every sixteen-bit value up to `largest`, with `largest` at the start of each scale group.
inline std::vector<std::byte> every_value_up_to(Float type, float largest) {
  std::vector<float> values;
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    if (values.size() % kScaleGroup == 0) values.push_back(largest);
    const float value = type == Float::kFloat16 ? kernels::from_float16(bits) : kernels::from_bfloat16(bits);
    if (std::abs(value) <= largest) values.push_back(value);
  }
  std::vector<std::byte> row(2 * values.size());
  kernels::reference::narrow(type, values, row.data());
  return row;
}

}  // namespace afdlink::test
