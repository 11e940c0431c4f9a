// The arithmetic on one row, in Highway, for the best vector target that the processor has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "afdlink/proto/layout.h"

namespace afdlink::kernels {

// Writes `hidden` fp8 values, and one scale per kScaleGroup of them.
void quantise_row(Float type, const std::byte* row, uint64_t hidden, uint8_t* values, float* scales);

struct Term {
  const std::byte* row;
  float weight;
};

// out = round(((0 + w0 * row0) + w1 * row1) + ...), in fp32 with no fused multiply-add.
void sum_rows(Float type, std::span<const Term> terms, uint64_t hidden, std::byte* out);

}  // namespace afdlink::kernels
