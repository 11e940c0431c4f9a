// What every wait has in common. One warp does the waiting, and all of its lanes make each call.
#pragma once

#include "afdlink/kernels/gpu/headers.h"

namespace afdlink::gpu {

// Lets the host release memory that no view has any more. One thread calls it, after the call's last read of a peer.
AFDLINK_DEVICE void finish_reading(const RankMemory& rank, int32_t workspace) {
  store_shared(&rank.board->in_use[workspace], 0);
}

class Watch {
 public:
  // From here until finish_reading, the addresses in `workspace.peers` stay mapped.
  AFDLINK_DEVICE Watch(const RankMemory& rank, Workspace& workspace, int32_t index, int64_t timeout_ns)
      : Watch(rank, workspace, index, timeout_ns, rank.board->peers.data(), rank.peers) {}

  AFDLINK_DEVICE Watch(const RankMemory& rank, Workspace& workspace, int32_t index, int64_t timeout_ns,
                       const PeerEntry* peers, uint32_t count)
      : rank_(rank), workspace_(workspace), peers_(peers), count_(count), deadline_(clock_ns() + timeout_ns) {
    if (lane() == 0)
      store_shared(&rank.board->in_use[index], workspace.view_version / 2 + (workspace.view_version == 0));
    fence_system();
    sync_warp();
    look();
    follow_view();
  }

  // Starts reading what the host has to say. Poll the peers next, so that both reads share one trip over PCIe.
  AFDLINK_DEVICE void look() {
    late_ = clock_ns() > deadline_;
    view_version_ = load_shared(&rank_.board->view_version);
    halt_ = load_shared(&rank_.board->halt);
    acknowledged_ = load_shared(&rank_.board->acknowledged);
  }

  // Returns whether the peers have changed, in which case what was polled is to be forgotten.
  AFDLINK_DEVICE bool follow_view() {
    if (!any(view_version_ != workspace_.view_version)) return false;
    const auto* source = reinterpret_cast<const uint64_t*>(peers_);
    auto* target = reinterpret_cast<uint64_t*>(workspace_.peers.data());
    uint64_t version = 0;
    do {
      version = shuffle(load_shared(&rank_.board->view_version), 0);
      fence_system();
      for (uint32_t i = lane(); i < count_ * sizeof(PeerEntry) / 8; i += kWarp) target[i] = load_shared(source + i);
      fence_system();
    } while (any(version % 2 != 0 || load_shared(&rank_.board->view_version) != version));
    if (lane() == 0) workspace_.view_version = version;
    sync_warp();
    return true;
  }

  AFDLINK_DEVICE bool has_failed() const { return any(load_shared(&rank_.counters->faults) > acknowledged_); }

  // For a poll that found too little: kNone to go on.
  AFDLINK_DEVICE Fault::Code reason_to_stop() const {
    if (any(halt_ == static_cast<uint64_t>(Halt::kEnded))) return Fault::Code::kEnded;
    if (any(halt_ == static_cast<uint64_t>(Halt::kMapping))) return Fault::Code::kMapping;
    return any(late_) ? Fault::Code::kTimeout : Fault::Code::kNone;
  }

 private:
  const RankMemory& rank_;
  Workspace& workspace_;
  const PeerEntry* peers_;
  uint32_t count_;
  int64_t deadline_;
  bool late_ = false;
  uint64_t view_version_ = 0;
  uint64_t halt_ = 0;
  uint64_t acknowledged_ = 0;
};

AFDLINK_DEVICE Standing standing_of(const PeerEntry& peer) { return static_cast<Standing>(peer.standing); }
AFDLINK_DEVICE bool is_live(const PeerEntry& peer) { return standing_of(peer) < Standing::kAwaited; }
AFDLINK_DEVICE bool is_responsive(const PeerEntry& peer) { return standing_of(peer) < Standing::kSuspect; }

}  // namespace afdlink::gpu
