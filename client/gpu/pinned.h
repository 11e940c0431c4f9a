#pragma once

#include <atomic>

#include "afdlink/base/memory.h"
#include "afdlink/kernels/gpu/device.h"

namespace afdlink::gpu {

// An array in host memory that kernels can reach. It starts as zeros.
template <typename T>
class Pinned {
 public:
  explicit Pinned(Device& device, uint64_t count = 1)
      : host_(create_shared_memory("afdlink-pinned", count * sizeof(T)).get(), 0, count * sizeof(T), Access::kWrite),
        device_(device.pin(host_.data(), host_.size())) {}

  T* host() const { return reinterpret_cast<T*>(host_.data()); }
  T* device() const { return reinterpret_cast<T*>(device_.get()); }

 private:
  Mapping host_;
  Device::Buffer device_;
};

// For a word that a kernel may be using.
inline std::atomic_ref<uint64_t> shared(uint64_t& word) { return std::atomic_ref(word); }

}  // namespace afdlink::gpu
