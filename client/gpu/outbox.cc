#include "afdlink/client/gpu/outbox.h"

#include <algorithm>

#include "afdlink/base/bits.h"
#include "afdlink/base/random.h"
#include "afdlink/proto/query.h"

namespace afdlink::gpu {
namespace {

// Returns why the NIC cannot reach this device's memory, or nothing if a transfer has just shown that it can.
std::optional<std::string> obstacle_to_gpu_direct(Device& device, const std::string& socket) {
  try {
    const SharedAllocation memory(device, 2 * kProbeBytes, true);
    const std::shared_ptr<void> stream = device.create_stream();
    std::vector<uint64_t> sent(kProbeBytes / sizeof(uint64_t), random_id());
    std::vector<uint64_t> arrived(sent.size());
    device.copy(stream.get(), memory.buffer.get(), sent.data(), kProbeBytes);
    probe_server(socket, memory.descriptors.dma_buf.get(), device.pci_address());
    device.copy(stream.get(), arrived.data(), memory.buffer.get() + kProbeBytes, kProbeBytes);
    if (arrived == sent) return std::nullopt;
    return "a test transfer arrived with other bytes; check the IOMMU and PCIe ACS";
  } catch (const Error& error) {
    // It ends up in a claim, which takes one short line.
    std::string text = std::string(error.what()).substr(0, 400);
    std::ranges::replace_if(
        text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
    return text;
  }
}

}  // namespace

uint64_t shared_size(uint64_t bytes) { return round_up(bytes, kShareGranularity); }

SharedAllocation::SharedAllocation(Device& device, uint64_t bytes, bool for_nic) {
  const Device::Shared shared = device.allocate_shared(shared_size(bytes));
  buffer = shared.buffer;
  descriptors.handle = Fd(shared.handle);
  if (for_nic) descriptors.dma_buf = Fd(device.export_dma_buf(buffer, shared_size(bytes)));
}

Outbox::Outbox(Device& device, const OutboxLayout& layout, const DeviceOptions& options, const std::string& socket) {
  Memory description{.device = options.device, .reason = "memory is host", .pci = device.pci_address()};
  bool direct = false;
  if (options.memory == "auto" || options.memory == "device") {
    const std::optional<std::string> obstacle = obstacle_to_gpu_direct(device, socket);
    direct = !obstacle;
    description.reason = direct ? "GPUDirect passed a test transfer" : "no GPUDirect: " + *obstacle;
  } else if (options.memory != "host") {
    throw InvalidArgument("memory must be auto, device or host");
  }

  if (direct || options.memory == "device") {
    SharedAllocation allocation(device, layout.outbox_bytes(), direct);
    description.domain = device.domain();
    memory_.emplace(layout, std::move(allocation.descriptors));
    payloads_ = allocation.buffer;
  } else {
    memory_.emplace(layout);
    payloads_ = device.pin(memory_->outbox.data(), memory_->outbox.size());
  }
  control_ = device.pin(&memory_->control.head(), memory_->control.bytes());
  memory_->payloads = payloads_.get();
  memory_->description = std::move(description);
}

}  // namespace afdlink::gpu
