// The host's half of a back end. The two runtimes differ in little but their prefix.
#pragma once

#include <memory>
#include <string>

#include "afdlink/kernels/gpu/device.h"
#include "afdlink/kernels/gpu/platform.h"

#if defined(__HIP__)
#define GPU(name) hip##name
#else
#define GPU(name) cuda##name
#endif

namespace afdlink::gpu {

class Runtime {
 public:
  Runtime(int index, Fail fail) : index_(index), fail_(fail) {}

  // Makes this GPU the thread's current one for as long as it lives, and then puts the caller's own back.
  class Selected {
   public:
    explicit Selected(const Runtime& runtime) : own_(runtime.index_) {
      if (GPU(GetDevice)(&previous_) != GPU(Success)) previous_ = own_;
      (void)GPU(SetDevice)(own_);  // If it fails, so does the call that it is for.
    }
    Selected(const Selected&) = delete;
    Selected& operator=(const Selected&) = delete;
    ~Selected() {
      if (previous_ != own_) (void)GPU(SetDevice)(previous_);
    }

   private:
    int own_;
    int previous_ = 0;
  };

  int index() const { return index_; }
  void fail(const std::string& message) const { fail_(message); }
  void check(GPU(Error_t) result, const std::string_view action) const {
    if (result == GPU(Success)) return;
    (void)GPU(GetLastError)();  // Or else the caller's next check of its own would find it.
    fail_("cannot " + std::string(action) + ": " + GPU(GetErrorString)(result));
  }

  // Calls `release` with this GPU selected, once the last copy is dropped.
  template <typename T, typename Release>
  std::shared_ptr<T> own(T* object, Release release) const {
    return {object, [runtime = *this, release](T* released) {
              const Selected selected(runtime);
              (void)release(released);
            }};
  }

 private:
  int index_;
  Fail fail_;
};

}  // namespace afdlink::gpu
