#pragma once

#include <array>
#include <atomic>
#include <memory>

namespace afdlink {

// Keeps a few idle objects for reuse by any thread, without a lock.
template <typename T>
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for (auto& slot : slots_) delete slot.load();
  }

  // Null if none is idle.
  std::unique_ptr<T> take() {
    for (auto& slot : slots_) {
      if (slot.load(std::memory_order_relaxed) == nullptr) continue;
      if (T* object = slot.exchange(nullptr, std::memory_order_acquire)) return std::unique_ptr<T>(object);
    }
    return nullptr;
  }

  // Destroys the object, and returns false, if the pool is full.
  bool put(std::unique_ptr<T> object) {
    T* const idle = object.release();
    for (auto& slot : slots_) {
      T* empty = nullptr;
      if (slot.compare_exchange_strong(empty, idle, std::memory_order_release, std::memory_order_relaxed)) return true;
    }
    delete idle;
    return false;
  }

 private:
  std::array<std::atomic<T*>, 32> slots_{};
};

}  // namespace afdlink
