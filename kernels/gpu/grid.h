// How threads work together: within a warp, and across the blocks of a kernel. No block ever waits for another.
#pragma once

#include <array>
#include <bit>

#include "afdlink/kernels/gpu/platform.h"

namespace afdlink::gpu {

inline constexpr uint32_t kThreads = 256;  // In every block.
inline constexpr uint32_t kWarps = kThreads / kWarp;

constexpr uint64_t pieces(uint64_t size, uint64_t piece) { return (size + piece - 1) / piece; }

AFDLINK_DEVICE uint32_t lane() { return thread_index() % kWarp; }
AFDLINK_DEVICE uint32_t warp_in_block() { return thread_index() / kWarp; }
AFDLINK_DEVICE bool any(bool vote) { return ballot(vote) != 0; }

// Every lane gets the value that lane `source` gave.
template <typename Value>
AFDLINK_DEVICE Value shuffle(Value value, uint32_t source) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(Value) / 4>>(value);
  AFDLINK_UNROLL
  for (uint32_t& word : words) word = shuffle_word(word, source);
  return std::bit_cast<Value>(words);
}

// The least value in each run of `width` lanes.
template <typename Value>
AFDLINK_DEVICE Value least(Value value, uint32_t width = kWarp) {
  AFDLINK_UNROLL
  for (uint32_t distance = 1; distance < width; distance *= 2) {
    const Value other = shuffle(value, lane() ^ distance);
    value = other < value ? other : value;
  }
  return value;
}

// The sum over this lane and those below it.
AFDLINK_DEVICE uint32_t running_sum(uint32_t value) {
  AFDLINK_UNROLL
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t below = shuffle(value, (lane() - distance) % kWarp);
    if (lane() >= distance) value += below;
  }
  return value;
}

AFDLINK_DEVICE uint32_t count_bits64(uint64_t bits) { return count_bits(bits) + count_bits(bits >> 32); }

// A reply has a row for each token whose `ranks` meet `mask`, in token order. A warp writes where each is, `stride`
// apart, and returns how many there are.
AFDLINK_DEVICE uint32_t number_rows(const uint64_t* ranks, uint32_t tokens, uint64_t mask, uint32_t* places,
                                    uint32_t stride) {
  uint32_t rows = 0;
  for (uint32_t first = 0; first < tokens; first += kWarp) {
    const uint64_t token = first + lane();
    const bool sent = token < tokens && (ranks[token] & mask) != 0;
    const uint64_t all = ballot(sent);
    if (sent) places[token * stride] = rows + count_bits64(all & ((uint64_t{1} << lane()) - 1));
    rows += count_bits64(all);
  }
  return rows;
}

// Every thread calls this when it is done. It is true in the last block to do so, which then sees what all have
// written.
AFDLINK_DEVICE bool is_last_block(uint32_t* finished, uint32_t blocks) {
  AFDLINK_SHARED bool last;
  sync_block();
  if (thread_index() == 0) {
    fence_device();
    last = atomic_add(finished, 1U) == blocks - 1;
    if (last) {
      *finished = 0;
      fence_device();
    }
  }
  sync_block();
  return last;
}

// Deals rows out to warps. With few rows, several warps share each, so that every multiprocessor has loads in flight.
// With many, a warp keeps a whole row, so that it looks up only once where the row goes.
class RowDeal {
 public:
  constexpr RowDeal(uint64_t rows, uint32_t segments) : rows_(rows), sharers_(segments == 0 ? 1 : segments) {
    while (sharers_ > 1 && rows * sharers_ > kEnoughWarps) sharers_ = (sharers_ + 1) / 2;
  }

  constexpr uint32_t blocks() const { return pieces(rows_ * sharers_, kWarps); }
  constexpr uint32_t sharers() const { return sharers_; }

  // For this warp of block `block`: it has segments first_segment, first_segment + sharers, and so on.
  AFDLINK_DEVICE bool has_row(uint32_t block) const { return row(block) < rows_; }
  AFDLINK_DEVICE uint32_t row(uint32_t block) const { return (block * kWarps + warp_in_block()) / sharers_; }
  AFDLINK_DEVICE uint32_t first_segment(uint32_t block) const { return (block * kWarps + warp_in_block()) % sharers_; }

 private:
  static constexpr uint64_t kEnoughWarps = 1 << 14;

  uint64_t rows_;
  uint32_t sharers_;
};

}  // namespace afdlink::gpu
