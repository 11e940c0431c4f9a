// The work on one row. A warp takes a segment at a time: each lane has a few chunks of 16 bytes, which it loads before
// it uses any, and neighbouring lanes have neighbouring chunks.
#pragma once

#include <cstddef>

#include "afdlink/kernels/gpu/grid.h"
#include "afdlink/kernels/numbers.h"

namespace afdlink::gpu {

struct alignas(16) Chunk {
  std::array<uint32_t, 4> words;
};

struct Segment {
  static constexpr uint32_t kChunks = 4;
  static constexpr uint32_t kBytes = kChunks * kWarp * sizeof(Chunk);

  static constexpr uint32_t count(uint64_t row_bytes) { return pieces(row_bytes, kBytes); }

  AFDLINK_DEVICE static uint64_t offset(uint32_t index, uint32_t chunk) {
    return uint64_t{index} * kBytes + (chunk * kWarp + lane()) * sizeof(Chunk);
  }

  AFDLINK_DEVICE static Segment filled(uint32_t word) {
    Segment segment;
    AFDLINK_UNROLL
    for (Chunk& chunk : segment.chunks) chunk = {{word, word, word, word}};
    return segment;
  }

  // Zeros lie past the row's end.
  AFDLINK_DEVICE static Segment load(const std::byte* row, uint64_t bytes, uint32_t index) {
    Segment segment = filled(0);
    if (is_aligned(row, bytes)) {
      AFDLINK_UNROLL
      for (uint32_t i = 0; i < kChunks; ++i) {
        if (offset(index, i) < bytes) segment.chunks[i] = *reinterpret_cast<const Chunk*>(row + offset(index, i));
      }
    } else {
      AFDLINK_UNROLL
      for (uint32_t i = 0; i < kChunks; ++i) segment.chunks[i] = load_bytes(row, offset(index, i), bytes);
    }
    return segment;
  }

  AFDLINK_DEVICE void store(std::byte* row, uint64_t bytes, uint32_t index) const {
    if (is_aligned(row, bytes)) {
      AFDLINK_UNROLL
      for (uint32_t i = 0; i < kChunks; ++i) {
        if (offset(index, i) < bytes) *reinterpret_cast<Chunk*>(row + offset(index, i)) = chunks[i];
      }
    } else {
      AFDLINK_UNROLL
      for (uint32_t i = 0; i < kChunks; ++i) store_bytes(chunks[i], row, offset(index, i), bytes);
    }
  }

  std::array<Chunk, kChunks> chunks;

 private:
  using Halves = std::array<uint64_t, 2>;

  AFDLINK_DEVICE static bool is_aligned(const std::byte* row, uint64_t bytes) {
    return (reinterpret_cast<uintptr_t>(row) | bytes) % sizeof(Chunk) == 0;
  }

  // A row of an odd size or place takes these. They shift bytes through the chunk, since indexing it would take it out
  // of its registers.
  AFDLINK_DEVICE static Chunk load_bytes(const std::byte* row, uint64_t first, uint64_t bytes) {
    Halves halves{};
    AFDLINK_NO_UNROLL
    for (uint64_t at = first; at < first + sizeof(Chunk); ++at) {
      const uint64_t byte = at < bytes ? static_cast<uint64_t>(row[at]) : 0;
      halves = {halves[0] >> 8 | halves[1] << 56, halves[1] >> 8 | byte << 56};
    }
    return std::bit_cast<Chunk>(halves);
  }

  AFDLINK_DEVICE static void store_bytes(const Chunk& chunk, std::byte* row, uint64_t first, uint64_t bytes) {
    auto halves = std::bit_cast<Halves>(chunk);
    AFDLINK_NO_UNROLL
    for (uint64_t at = first; at < first + sizeof(Chunk) && at < bytes; ++at) {
      row[at] = static_cast<std::byte>(halves[0]);
      halves = {halves[0] >> 8 | halves[1] << 56, halves[1] >> 8};
    }
  }
};

// A row as it travels and as experts get it: the segments of its values, then those of its scales.
struct WireRow {
  static constexpr uint32_t segments(const RoutedLayout& layout) {
    return Segment::count(layout.value_bytes()) + Segment::count(layout.scale_bytes());
  }

  AFDLINK_DEVICE WireRow(const RoutedLayout& layout, uint32_t segment)
      : is_scales(segment >= Segment::count(layout.value_bytes())),
        index(is_scales ? segment - Segment::count(layout.value_bytes()) : segment),
        bytes(is_scales ? layout.scale_bytes() : layout.value_bytes()),
        offset(is_scales ? layout.scales_offset() : 0) {}

  bool is_scales;
  uint32_t index;   // Within that part.
  uint64_t bytes;   // Of that part.
  uint64_t offset;  // Of that part, within a block's row.
};

template <Float Type>
using Values = std::array<float, sizeof(Chunk) / size_of(Type)>;

template <Float Type>
AFDLINK_DEVICE float widen(uint32_t bits) {
  if constexpr (Type == Float::kFloat32) {
    return kernels::float_of(bits);
  } else {
    return Type == Float::kBfloat16 ? kernels::from_bfloat16(bits) : widen_half(bits);
  }
}

template <Float Type>
AFDLINK_DEVICE Values<Type> widen(const Chunk& chunk) {
  constexpr uint32_t kPerWord = 4 / size_of(Type);
  Values<Type> values;
  AFDLINK_UNROLL
  for (uint32_t i = 0; i < values.size(); ++i) values[i] = widen<Type>(chunk.words[i / kPerWord] >> i % kPerWord * 16);
  return values;
}

template <Float Type>
AFDLINK_DEVICE Chunk narrow(const Values<Type>& values) {
  Chunk chunk;
  AFDLINK_UNROLL
  for (uint32_t i = 0; i < chunk.words.size(); ++i) {
    if constexpr (Type == Float::kFloat32) {
      chunk.words[i] = kernels::bits_of(kernels::canonical(values[i]));
    } else if constexpr (Type == Float::kBfloat16) {
      chunk.words[i] = kernels::to_bfloat16(values[2 * i]) | uint32_t{kernels::to_bfloat16(values[2 * i + 1])} << 16;
    } else {
      chunk.words[i] = kernels::to_float16(values[2 * i]) | uint32_t{kernels::to_float16(values[2 * i + 1])} << 16;
    }
  }
  return chunk;
}

#ifndef AFDLINK_HARDWARE_FP8
AFDLINK_DEVICE uint32_t to_fp8_pair(float low, float high) { return kernels::to_fp8(low) | kernels::to_fp8(high) << 8; }
#endif

// As bits, which put infinities and NaNs above every number.
template <Float Type>
AFDLINK_DEVICE uint32_t largest_magnitude(const Values<Type>& values, uint32_t largest = 0) {
  AFDLINK_UNROLL
  for (const float value : values) {
    const uint32_t magnitude = kernels::bits_of(value) & kernels::kMagnitudeMask;
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

template <Float Type>
AFDLINK_DEVICE uint32_t largest_in_row(const std::byte* row, uint64_t bytes) {
  uint32_t largest = 0;
  for (uint32_t index = 0; index < Segment::count(bytes); ++index) {
    const Segment segment = Segment::load(row, bytes, index);
    AFDLINK_UNROLL
    for (const Chunk& chunk : segment.chunks) largest = largest_magnitude<Type>(widen<Type>(chunk), largest);
  }
  return ~least(~largest);
}

AFDLINK_DEVICE uint32_t encode_pair(Wire wire, float low, float high) {
  if (wire == Wire::kInt8) return kernels::encode(Wire::kInt8, low) | kernels::encode(Wire::kInt8, high) << 8;
  const uint32_t pair = to_fp8_pair(low, high);
  if (wire != Wire::kFp8Fnuz) return pair;
  return ((pair & 0xff) == 0x80 ? 0 : pair & 0xff) | (pair >> 8 == 0x80 ? 0 : pair & 0xff00);
}

// Quantises one segment of a plain row into a block's row. `row_largest` is for a format with one scale per row.
template <Float Type>
AFDLINK_DEVICE void quantise(const RoutedLayout& layout, const Segment& segment, uint32_t index, uint32_t row_largest,
                             std::byte* row) {
  constexpr uint32_t kValues = Values<Type>().size();
  struct alignas(kValues) Codes {
    std::array<uint32_t, kValues / 4> words;
  };
  const Wire wire = layout.wire;
  const uint64_t scales_offset = layout.scales_offset();
  AFDLINK_UNROLL
  for (uint32_t i = 0; i < Segment::kChunks; ++i) {
    const Values<Type> values = widen<Type>(segment.chunks[i]);
    const kernels::Scaling scaling(
        wire, wire == Wire::kInt8 ? row_largest : ~least(~largest_magnitude<Type>(values), kScaleGroup / kValues));
    Codes codes;
    AFDLINK_UNROLL
    for (uint32_t word = 0; word < codes.words.size(); ++word) {
      const auto pair = [&](uint32_t at) {
        return encode_pair(wire, values[at] * scaling.factor, values[at + 1] * scaling.factor);
      };
      codes.words[word] =
          scaling.finite ? pair(4 * word) | pair(4 * word + 2) << 16 : kernels::nan_code(wire) * 0x01010101U;
    }
    // The values are padded to a whole word, but no further.
    const uint64_t first = Segment::offset(index, i) / size_of(Type);
    if (first + kValues <= scales_offset) {
      *reinterpret_cast<Codes*>(row + first) = codes;
    } else if (first < layout.hidden) {
      *reinterpret_cast<uint32_t*>(row + first) = codes.words[0];
    }
    const uint64_t group = first / kScaleGroup;
    if (first % kScaleGroup != 0 || group * layout.format().scale_size >= layout.scale_bytes()) continue;
    if (wire == Wire::kFp8Ue8m0) {
      row[scales_offset + group] = static_cast<std::byte>(first < layout.hidden ? scaling.stored : 0x7f);
    } else {
      reinterpret_cast<uint32_t*>(row + scales_offset)[group] = scaling.stored;
    }
  }
}

// Up to 64 weighted rows, of which term i is held by lane i % kWarp.
struct Terms {
  static constexpr uint32_t kRounds = 64 / kWarp;

  std::array<const std::byte*, kRounds> rows;  // Null where there is none.
  std::array<float, kRounds> weights;
};

AFDLINK_DEVICE Segment first_term(const Terms& terms, uint64_t bytes, uint32_t index) {
  const std::byte* row = terms.rows[0];
  if (!any(row != nullptr)) row = terms.rows[Terms::kRounds - 1];
  return Segment::load(shuffle(row, lowest_bit(ballot(row != nullptr))), bytes, index);
}

// One segment of ((start + w0 * row0) + w1 * row1) + ..., in fp32 with no fused multiply-add; or only some
// of its chunks.
template <Float Type, uint32_t First = 0, uint32_t Count = Segment::kChunks>
class SegmentSum {
 public:
  AFDLINK_DEVICE explicit SegmentSum(float start) {
    AFDLINK_UNROLL
    for (Values<Type>& sum : sums_) {
      AFDLINK_UNROLL
      for (float& value : sum) value = start;
    }
  }

  AFDLINK_DEVICE void add(const Segment& segment, float weight) {
    AFDLINK_UNROLL
    for (uint32_t i = 0; i < Count; ++i) {
      const Values<Type> values = widen<Type>(segment.chunks[First + i]);
      AFDLINK_UNROLL
      for (uint32_t v = 0; v < values.size(); ++v) sums_[i][v] += weight * values[v];
    }
  }

  AFDLINK_DEVICE Segment rounded(Segment result = {}) const {
    AFDLINK_UNROLL
    for (uint32_t i = 0; i < Count; ++i) result.chunks[First + i] = narrow<Type>(sums_[i]);
    return result;
  }

 private:
  std::array<Values<Type>, Count> sums_;
};

template <Float Type>
AFDLINK_DEVICE Segment sum_rows(float start, const Terms& terms, uint64_t bytes, uint32_t index) {
  SegmentSum<Type> sum(start);
  AFDLINK_UNROLL
  for (uint32_t round = 0; round < Terms::kRounds; ++round) {
    // Two at a time, for twice the loads in flight.
    for (uint64_t left = ballot(terms.rows[round] != nullptr); left != 0; left &= left - 1) {
      const uint32_t one = lowest_bit(left);
      left &= left - 1;
      const uint32_t two = left != 0 ? lowest_bit(left) : one;
      const Segment first = Segment::load(shuffle(terms.rows[round], one), bytes, index);
      const Segment second = Segment::load(shuffle(terms.rows[round], two), two != one ? bytes : 0, index);
      sum.add(first, shuffle(terms.weights[round], one));
      if (two != one) sum.add(second, shuffle(terms.weights[round], two));
    }
  }
  return sum.rounded();
}

// The sum of `count` rows of replies. One alone keeps its bits, and -0 + x is x, even for -0.
template <Float Type>
AFDLINK_DEVICE Segment add_replies(const Terms& terms, uint32_t count, uint64_t bytes, uint32_t index) {
  return count == 1 ? first_term(terms, bytes, index) : sum_rows<Type>(count == 0 ? 0.0F : -0.0F, terms, bytes, index);
}

}  // namespace afdlink::gpu
