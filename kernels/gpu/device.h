// What a back end's module gives the client: one GPU. Any thread may call it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "afdlink/kernels/gpu/launches.h"

namespace afdlink::gpu {

// A cudaStream_t or hipStream_t. Null is the default stream.
using Stream = void*;

// Its size is a multiple of this where memory is shared by descriptor.
inline constexpr uint64_t kShareGranularity = 2 << 20;

class Device {
 public:
  // An address on the device. Dropping the last copy releases the memory, and may wait for every running kernel.
  using Buffer = std::shared_ptr<std::byte>;
  struct Shared {
    Buffer buffer;
    int handle = -1;  // A descriptor, which the caller closes.
  };

  virtual ~Device() = default;

  virtual std::string pci_address() const = 0;
  // The same text for GPUs that can read one another's shared memory.
  virtual std::string domain() const = 0;

  virtual Buffer allocate(uint64_t bytes) = 0;  // Zeroed.
  // Makes a writable, shared mapping of host memory reachable. It must outlive the buffer.
  virtual Buffer pin(void* host, uint64_t bytes) = 0;
  virtual Shared allocate_shared(uint64_t bytes) = 0;
  virtual Buffer import_shared(int handle, uint64_t bytes) = 0;
  virtual int export_dma_buf(const Buffer& shared, uint64_t bytes) = 0;

  virtual std::shared_ptr<void> create_stream() = 0;
  virtual void launch(Stream stream, const Launch& launch) = 0;
  // In either direction. It returns once the stream has got that far.
  virtual void copy(Stream stream, void* target, const void* source, uint64_t bytes) = 0;
  virtual bool is_idle(Stream stream) = 0;
  virtual bool is_capturing(Stream stream) = 0;
  // Returns a function that replays what `record` put on the stream.
  virtual std::function<void(Stream)> capture(Stream stream, const std::function<void()>& record) = 0;
  // Waits for every stream. It is for destructors, and so ignores errors.
  virtual void synchronise() noexcept = 0;
  // Keeps the calling thread's calls from breaking another thread's capture.
  virtual void enter_background() = 0;
};

// Throws. A module reports every failure through it, and so needs none of the client's types.
using Fail = void (*)(const std::string& message);

// Changes whenever this file, launches.h or state.h does.
inline constexpr const char* kModuleEntry = "afdlink_open_device_1";

}  // namespace afdlink::gpu

extern "C" [[gnu::visibility("default")]] afdlink::gpu::Device* afdlink_open_device_1(int index,
                                                                                      afdlink::gpu::Fail fail);
