// Decides where a GPU rank's blocks lie, and allocates them there.
#pragma once

#include "afdlink/client/accelerator.h"
#include "afdlink/client/gpu/options.h"
#include "afdlink/kernels/gpu/device.h"

namespace afdlink::gpu {

struct SharedAllocation {
  SharedAllocation(Device& device, uint64_t bytes, bool for_nic);

  Device::Buffer buffer;
  DeviceDescriptors descriptors;
};

uint64_t shared_size(uint64_t bytes);

class Outbox {
 public:
  // `socket` is the server's, which makes the test transfer.
  Outbox(Device& device, const OutboxLayout& layout, const DeviceOptions& options, const std::string& socket);

  const OwnMemory& memory() const { return *memory_; }
  // The device's address of something in the control area.
  uint64_t* on_device(const void* field) const {
    return reinterpret_cast<uint64_t*>(control_.get() + memory_->control.offset_of(field));
  }

 private:
  std::optional<OwnMemory> memory_;
  Device::Buffer control_;
  Device::Buffer payloads_;
};

}  // namespace afdlink::gpu
