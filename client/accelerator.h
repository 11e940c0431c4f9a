// A rank's own memory, and what a GPU adds to following its group.
#pragma once

#include <optional>

#include "afdlink/client/view.h"

namespace afdlink {

struct DeviceDescriptors {
  Fd handle;   // For neighbours to import.
  Fd dma_buf;  // For the NIC, if that can reach the device.
};

struct OwnMemory {
  // Without `device`, the outbox is in host memory.
  explicit OwnMemory(const OutboxLayout& layout, std::optional<DeviceDescriptors> device = {})
      : control_fd(ControlArea::create(layout)),
        outbox_fd(device ? std::move(device->handle) : create_shared_memory("afdlink-outbox", layout.outbox_bytes())),
        dma_buf(device ? std::move(device->dma_buf) : Fd()),
        control(control_fd.get(), layout, Access::kWrite),
        outbox(device ? Mapping() : Mapping(outbox_fd.get(), 0, layout.outbox_bytes(), Access::kWrite)),
        payloads(outbox.data()) {}

  Fd control_fd;
  Fd outbox_fd;
  Fd dma_buf;
  ControlArea control;
  Mapping outbox;
  std::byte* payloads;  // Where the rank's kernels find the outbox.
  Memory description;
};

// The thread that drives the Attachment calls it, so nothing here may wait for the GPU: heartbeats would stop.
class Accelerator {
 public:
  virtual const OwnMemory& memory() const = 0;

  // These two are done in the background. `news_fd` is signalled when one has finished or failed.
  virtual void map(std::shared_ptr<PeerBlocks> blocks) = 0;
  virtual void stock_mirrors(int count) = 0;
  virtual int news_fd() const = 0;
  virtual std::optional<DeviceDescriptors> take_mirror() = 0;
  virtual std::string failure() const = 0;

  // Tells the kernels of a view, before any host thread can see it.
  virtual void show(const View& view) = 0;
  virtual void tick() = 0;
  // Makes waiting kernels exit. Any thread may call it.
  virtual void end() = 0;

 protected:
  ~Accelerator() = default;
};

}  // namespace afdlink
