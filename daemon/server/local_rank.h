// A rank attached to this server, and the memory that it has passed.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "afdlink/proto/block.h"
#include "afdlink/proto/messages.h"
#include "afdlink/transport/transport.h"

namespace afdlink {

// An allocation on a device, which the server passes on and registers but never maps.
struct DeviceMemory {
  Fd handle;
  Fd dma_buf;
};

class LocalRank {
 public:
  // Throws InvalidArgument if the claim, whose group is resolved, or the memory is not valid.
  LocalRank(Claim claim, std::vector<Fd> descriptors, std::vector<int> cpus = {});

  const Claim& claim() const { return claim_; }
  const OutboxLayout& layout() const { return layout_; }
  const ControlArea& control() const { return control_; }
  const Locality& locality() const { return locality_; }
  const RemoteBell& bell() const { return bell_; }

  int control_fd() const { return descriptors_[0].get(); }
  int outbox_fd() const { return descriptors_[1].get(); }

  // Registers the outbox when its first reader on another node appears. The control thread calls this before it hands
  // the rank to a feed.
  const Region* register_outbox(Transport& transport);

  // The NIC can reach this rank's device, so the mirrors that it reads can lie there too.
  bool gpu_direct() const { return descriptors_.size() == 3; }
  // Memory for one such mirror. Empty if the rank has yet to supply it.
  std::optional<DeviceMemory> take_mirror_memory();
  // How many more to ask the rank for, to make up for the calls that came back empty since the last time.
  int order_mirror_memory();
  void supply_mirror_memory(std::vector<Fd>& descriptors);

  bool silent = false;  // For the control thread.

 private:
  Claim claim_;
  OutboxLayout layout_;
  std::vector<Fd> descriptors_;
  ControlArea control_;
  RemoteBell bell_;
  Locality locality_;
  std::map<const Transport*, std::unique_ptr<Region>> outboxes_;
  std::vector<DeviceMemory> supplied_;
  int lacking_ = 0;
  int ordered_ = 0;
};

using LocalRanks = std::vector<std::shared_ptr<LocalRank>>;

// Null if there is none.
std::shared_ptr<LocalRank> find_rank(const LocalRanks& ranks, uint64_t incarnation);

}  // namespace afdlink
