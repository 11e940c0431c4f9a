// What kernels/gpu/platform.h gives the kernels, on the CPU. Each GPU thread is a fiber; see fibers.h.
#pragma once

#include <atomic>
#include <bit>

#include "afdlink/kernels/numbers.h"
#include "gpu/emulation/fibers.h"

#define AFDLINK_DEVICE inline
#define AFDLINK_SHARED static thread_local  // A stream's thread runs one block at a time.
#define AFDLINK_UNROLL
#define AFDLINK_NO_UNROLL

namespace afdlink::gpu {

inline constexpr uint32_t kWarp = AFDLINK_EMULATED_WARP;

using emulation::block_index;
using emulation::clock_ns;
using emulation::sync_block;
using emulation::thread_index;

inline void sync_warp() { emulation::exchange(0); }
inline uint32_t shuffle_word(uint32_t word, uint32_t lane) { return emulation::exchange(word)[lane]; }
inline uint64_t ballot(bool vote) {
  uint64_t votes = 0;
  for (uint32_t lane = 0; const uint64_t one : emulation::exchange(vote ? 1 : 0)) votes |= one << lane++;
  return votes;
}
inline uint32_t count_bits(uint32_t bits) { return std::popcount(bits); }
inline uint32_t lowest_bit(uint64_t bits) { return std::countr_zero(bits); }

inline void fence_device() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void fence_system() { fence_device(); }
inline uint64_t load_shared(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline void store_shared(uint64_t* word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }

template <typename Word>
Word atomic_add(Word* word, Word value) {
  return std::atomic_ref(*word).fetch_add(value);
}
template <typename Word>
Word atomic_or(Word* word, Word value) {
  return std::atomic_ref(*word).fetch_or(value);
}
template <typename Word>
Word atomic_max(Word* word, Word value) {
  Word old = std::atomic_ref(*word).load();
  while (old < value && !std::atomic_ref(*word).compare_exchange_weak(old, value)) {
  }
  return old;
}

inline float widen_half(uint16_t bits) { return kernels::from_float16(bits); }

}  // namespace afdlink::gpu
