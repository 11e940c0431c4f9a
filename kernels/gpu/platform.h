// All that the kernels need from CUDA or HIP. The tests' emulation supplies the same names.
#pragma once

#include <cstdint>

#if defined(AFDLINK_GPU_PLATFORM)
#include AFDLINK_GPU_PLATFORM
#else

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#endif

#define AFDLINK_DEVICE __device__ inline __attribute__((always_inline))
#define AFDLINK_SHARED __shared__
#define AFDLINK_UNROLL _Pragma("unroll")
#define AFDLINK_NO_UNROLL _Pragma("unroll 1")

namespace afdlink::gpu {

// load_shared and store_shared are relaxed atomics at system scope. The fences are sequentially consistent.
// The atomic_ functions are relaxed, for device memory, and return the old value.

#if defined(__HIP__)

inline constexpr uint32_t kWarp = 64;

// Compiler builtins alone, so that no ROCm device library is needed.
AFDLINK_DEVICE uint32_t thread_index() { return __builtin_amdgcn_workitem_id_x(); }
AFDLINK_DEVICE uint32_t block_index() { return __builtin_amdgcn_workgroup_id_x(); }
AFDLINK_DEVICE int64_t clock_ns() { return static_cast<int64_t>(__builtin_amdgcn_s_memrealtime() * 10); }  // 100 MHz

AFDLINK_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
AFDLINK_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}
AFDLINK_DEVICE uint64_t ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
AFDLINK_DEVICE uint32_t shuffle_word(uint32_t word, uint32_t lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, word);
}
AFDLINK_DEVICE uint32_t count_bits(uint32_t bits) { return __builtin_popcount(bits); }
AFDLINK_DEVICE uint32_t lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }

AFDLINK_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
AFDLINK_DEVICE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
AFDLINK_DEVICE uint64_t load_shared(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
AFDLINK_DEVICE void store_shared(uint64_t* word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }

template <typename Word>
AFDLINK_DEVICE Word atomic_add(Word* word, Word value) {
  return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <typename Word>
AFDLINK_DEVICE Word atomic_or(Word* word, Word value) {
  return __hip_atomic_fetch_or(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <typename Word>
AFDLINK_DEVICE Word atomic_max(Word* word, Word value) {
  return __hip_atomic_fetch_max(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

AFDLINK_DEVICE float widen_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

#else

inline constexpr uint32_t kWarp = 32;

AFDLINK_DEVICE uint32_t thread_index() { return threadIdx.x; }
AFDLINK_DEVICE uint32_t block_index() { return blockIdx.x; }
AFDLINK_DEVICE int64_t clock_ns() {
  int64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

AFDLINK_DEVICE void sync_block() { __syncthreads(); }
AFDLINK_DEVICE void sync_warp() { __syncwarp(); }
AFDLINK_DEVICE uint64_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
AFDLINK_DEVICE uint32_t shuffle_word(uint32_t word, uint32_t lane) { return __shfl_sync(~0U, word, lane); }
AFDLINK_DEVICE uint32_t count_bits(uint32_t bits) { return __popc(bits); }
AFDLINK_DEVICE uint32_t lowest_bit(uint64_t bits) { return __ffsll(static_cast<long long>(bits)) - 1; }

AFDLINK_DEVICE void fence_device() { __threadfence(); }
AFDLINK_DEVICE void fence_system() { __threadfence_system(); }
AFDLINK_DEVICE uint64_t load_shared(const uint64_t* word) {
  uint64_t value = 0;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
AFDLINK_DEVICE void store_shared(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

// CUDA's overloads know a 64-bit word only as unsigned long long.
AFDLINK_DEVICE unsigned* native(uint32_t* word) { return word; }
AFDLINK_DEVICE unsigned long long* native(uint64_t* word) { return reinterpret_cast<unsigned long long*>(word); }

template <typename Word>
AFDLINK_DEVICE Word atomic_add(Word* word, Word value) {
  return atomicAdd(native(word), value);
}
template <typename Word>
AFDLINK_DEVICE Word atomic_or(Word* word, Word value) {
  return atomicOr(native(word), value);
}
template <typename Word>
AFDLINK_DEVICE Word atomic_max(Word* word, Word value) {
  return atomicMax(native(word), value);
}

AFDLINK_DEVICE float widen_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

// gfx942 converts only to e4m3fnuz, which is another format.
#if __CUDA_ARCH__ >= 890
#define AFDLINK_HARDWARE_FP8
AFDLINK_DEVICE uint32_t to_fp8_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}
#endif

#endif

}  // namespace afdlink::gpu

#endif
