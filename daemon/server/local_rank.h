// A rank attached to this server, and the memory that it has passed.
#pragma once

#include <memory>
#include <vector>

#include "afdlink/proto/block.h"
#include "afdlink/proto/messages.h"
#include "afdlink/transport/transport.h"

namespace afdlink {

class LocalRank {
 public:
  // Throws InvalidArgument if the claim, whose group is resolved, or the memory is not valid.
  LocalRank(Claim claim, std::vector<Fd> descriptors);

  const Claim& claim() const { return claim_; }
  const OutboxLayout& layout() const { return layout_; }
  const ControlArea& control() const { return control_; }
  const RemoteBell& bell() const { return bell_; }

  int control_fd() const { return descriptors_[0].get(); }
  int outbox_fd() const { return descriptors_[1].get(); }

  // Registers the outbox when its first reader on another node appears. The control thread calls this before it hands
  // the rank to a feed.
  void register_outbox(Transport& transport);
  const Region* outbox() const { return outbox_.get(); }

  bool silent = false;  // For the control thread.

 private:
  Claim claim_;
  OutboxLayout layout_;
  std::vector<Fd> descriptors_;
  ControlArea control_;
  RemoteBell bell_;
  std::unique_ptr<Region> outbox_;
};

using LocalRanks = std::vector<std::shared_ptr<LocalRank>>;

// Null if there is none.
std::shared_ptr<LocalRank> find_rank(const LocalRanks& ranks, uint64_t incarnation);

}  // namespace afdlink
