// What one connection has on one rail: queue pairs that share a completion queue and a receive queue, and the buffers
// of their messages, which no peer can address.
#pragma once

#include "afdlink/base/memory.h"
#include "afdlink/transport/verbs/region.h"

namespace afdlink {

// One end of a rail, as it is told to the peer.
struct RailAddress {
  uint16_t lid = 0;
  int mtu = IBV_MTU_256;
  std::vector<Gid> gids;
  std::vector<uint32_t> queue_pairs;  // None if it takes no part.
};

// How to reach the other end.
struct Route {
  ibv_ah_attr path{};
  ibv_mtu mtu = IBV_MTU_256;
  uint32_t first_psn = 0;  // In both directions.
};

class RailQueues {
 public:
  static constexpr uint32_t kBuffers = 128;  // In each direction.
  static constexpr uint32_t kBufferBytes = 832;
  static constexpr uint32_t kScratchBytes = 4096;  // The largest MTU. A message that outgrows its buffer spills here.
  static constexpr uint32_t kSendQueueDepth = 512;

  RailQueues(const Port& port, int queue_pairs);

  const Port& port() const { return port_; }
  ibv_cq* completions() const { return completions_.get(); }
  int wake_fd() const { return channel_->fd; }
  ibv_qp* queue_pair(int index) const { return queue_pairs_[index].get(); }
  ibv_qp* loopback() const { return loopback_.get(); }
  std::vector<uint32_t> queue_pair_numbers() const;
  uint32_t inline_bytes() const { return inline_bytes_; }

  // On RoCE these block while the kernel resolves the address, for a second if nobody answers. They throw Unavailable.
  void connect(int index, Route route, uint32_t peer) const;
  void connect_loopback(const Route& route) const { connect(loopback(), route, loopback_->qp_num); }

  std::byte* outgoing(uint32_t buffer) const { return buffers_.data() + buffer * kBufferBytes; }
  std::byte* incoming(uint32_t buffer) const { return outgoing(kBuffers + buffer); }
  std::byte* scratch() const { return outgoing(2 * kBuffers); }
  ibv_sge element(const std::byte* data, uint32_t bytes) const {
    return {reinterpret_cast<uintptr_t>(data), bytes, registration_->lkey};
  }

  // These two return an error number. A receive's wr_id is its buffer.
  int post_receive(uint32_t buffer) const;
  int arm() const;

 private:
  using QueuePair = VerbsHandle<ibv_qp, ibv_destroy_qp>;

  QueuePair create_queue_pair(uint32_t depth, unsigned access);
  void connect(ibv_qp* queue_pair, const Route& route, uint32_t peer) const;
  void modify(ibv_qp* queue_pair, ibv_qp_attr attributes, int mask) const;

  const Port& port_;
  uint32_t inline_bytes_ = 128;  // Enough for the header of a routed block. Lowered to what the device grants.
  // In the order that tears down safely: the queue pairs go first.
  Mapping buffers_;
  Registration registration_;
  VerbsHandle<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  VerbsHandle<ibv_cq, ibv_destroy_cq> completions_;
  VerbsHandle<ibv_srq, ibv_destroy_srq> receives_;
  QueuePair loopback_;  // Connected to itself, for flushes.
  std::vector<QueuePair> queue_pairs_;
};

}  // namespace afdlink
