// A reliable queue pair. A write is one chain of work requests behind one doorbell: an RDMA write per range, and then a
// write with immediate that puts the header in the peer's ring. Only that last one is signalled, and its completion at
// the receiver proves that the ranges are visible.
#pragma once

#include <array>

#include "afdlink/transport/verbs/port.h"

namespace afdlink {

class VerbsConnection final : public Connection {
 public:
  explicit VerbsConnection(const Port& port);

  std::string address() const override;
  void confirm(const std::string& answer) override;

  bool write(const Write& write) override;
  bool poll(Receiver& receiver) override;
  int wake_fd() const override { return channel_->fd; }
  void arm() override;

 private:
  static constexpr uint32_t kMaxWrites = 128;  // Unfinished ones.
  static constexpr uint32_t kReceives = 128;
  // A finished write has used up a receive, which is posted again only after its header is read. So the sender is never
  // further ahead than this, and the ring needs no credits.
  static constexpr uint32_t kRingSlots = kMaxWrites + kReceives;
  static constexpr uint32_t kSendQueueDepth = 1024;
  static constexpr uint32_t kMaxChain = 512;  // Ranges are split at the port's largest message, usually 1 GiB.
  static constexpr uint32_t kWantedInline = 128;

  void create_queue_pair();
  void modify(ibv_qp_attr attributes, int mask);
  bool post_receives(uint32_t count);
  // Appends an RDMA write to `chain_`. Null if it is full.
  ibv_send_wr* append(uint32_t& length, const ibv_sge& source, uint64_t target, uint64_t key);

  const Port& port_;
  // In the order that tears down safely: the queue pair goes first.
  VerbsRegion outgoing_headers_;
  VerbsRegion incoming_headers_;
  VerbsHandle<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  VerbsHandle<ibv_cq, ibv_destroy_cq> completions_;
  VerbsHandle<ibv_qp, ibv_destroy_qp> queue_pair_;

  uint32_t inline_bytes_ = 0;
  uint32_t first_psn_;
  RegionKey peer_headers_;

  std::array<ibv_send_wr, kMaxChain> chain_;
  std::array<ibv_sge, kMaxChain> sources_;
  uint32_t free_requests_ = kSendQueueDepth;
  uint64_t received_ = 0;
};

}  // namespace afdlink
