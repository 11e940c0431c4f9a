// The work on one row, in Highway, for the best vector target that the processor has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "afdlink/proto/layout.h"

namespace afdlink::kernels {

// Writes one row of a fused format: its values and its scales.
void quantise_row(const RoutedLayout& layout, const std::byte* row, uint8_t* values, std::byte* scales);

struct Term {
  const std::byte* row;
  float weight;
  const std::byte* next_row;  // Only prefetched: a row that the next call will read.
};

// out = round(((start + w0 * row0) + w1 * row1) + ...), in fp32 with no fused multiply-add.
void sum_rows(Float type, float start, std::span<const Term> terms, uint64_t hidden, std::byte* out);

// A copy that bypasses the cache, which spares reading the target first. Call finish_streaming before it is published.
void stream_row(const std::byte* row, uint64_t bytes, std::byte* target);
void finish_streaming();

}  // namespace afdlink::kernels
