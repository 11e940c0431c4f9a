// The receiving half of a mirror: memory that another server writes, and whose headers this one publishes.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "afdlink/daemon/server/local_rank.h"
#include "afdlink/daemon/server/notice.h"

namespace afdlink {

// Who reads a mirror. The epoch advances whenever that changes.
struct MirrorReaders {
  uint32_t epoch = 0;
  std::vector<std::shared_ptr<const LocalRank>> ranks;
};

class Mirror {
 public:
  // Without `device`, it is in host memory.
  Mirror(Transport& transport, RailMask near, const Group& group, Role writer, std::optional<DeviceMemory> device);

  uint64_t id() const { return id_; }
  const ControlArea& control() const { return control_; }
  int control_fd() const { return control_fd_.get(); }
  int outbox_fd() const { return outbox_fd_.get(); }
  bool on_device() const { return on_device_; }
  const Region& region() const { return *region_; }

  // On the poller. Returns whether the control thread has news to act on.
  bool receive(const Notice& notice, std::span<const std::byte> header_bytes, const MirrorReaders& readers);
  // On the poller, before a new reader is given the mirror: strikes from each request those who were not yet reading
  // when it came. A successor must not serve a request that its predecessor may have finished; open ones are sent
  // again.
  void admit(const MirrorReaders& readers);

  bool writer_lost() const { return writer_lost_.load(); }
  bool retired() const { return retired_.load(); }

 private:
  const uint64_t id_;
  const Role writer_;
  const OutboxLayout layout_;
  const bool on_device_;
  const Fd control_fd_;
  const Fd outbox_fd_;
  const ControlArea control_;
  const std::unique_ptr<Region> region_;

  std::array<uint64_t, kMaxFfnRanks> admitted_{};  // Each reader's incarnation.
  std::atomic<bool> writer_lost_ = false;
  std::atomic<bool> retired_ = false;
};

}  // namespace afdlink
