// What a rank knows of its group at one moment. Views are immutable, so the hot path reads them without a lock, and
// each keeps the memory that it points to mapped.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "afdlink/base/waiting.h"
#include "afdlink/kernels/routing.h"
#include "afdlink/proto/block.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

// The blocks that one peer writes for this rank, one per stage: its own if it is in this domain, and otherwise a
// mirror. Of a fellow it has every block, numbered as this rank's own are.
class PeerBlocks {
 public:
  // `descriptors` are those that came with the message.
  PeerBlocks(const Claim& reader, const Peer& peer, std::vector<Fd>& descriptors);

  const HeaderSlot& slot(int stage) const { return slots_[stage]; }
  // For a GPU rank, an address on its device.
  const std::byte* payload(int stage) const { return payloads_ + stage * block_bytes_; }
  const std::atomic<uint64_t>& publications() const { return origin_.control.head().publications; }
  uint64_t block_bytes() const { return block_bytes_; }
  // Empty for a mirror.
  const std::optional<RemoteBell>& bell() const { return bell_; }
  bool from_gpu() const { return from_gpu_; }

  // ---- For a GPU rank, whose Accelerator makes the blocks reachable before any view has them
  struct Origin {
    ControlArea control;
    Mapping payloads;  // If they are in host memory. Otherwise, they are at `offset` in the allocation of `handle`.
    Fd handle;
    uint64_t offset = 0;
    uint64_t allocation_bytes = 0;
  };
  const Origin& origin() const { return origin_; }
  void place_on_device(const std::byte* control, const std::byte* payloads);
  const uint64_t* device_slots() const { return device_slots_.load(); }

 private:
  Origin origin_;
  const HeaderSlot* slots_;
  const std::byte* payloads_;
  uint64_t block_bytes_;
  std::optional<RemoteBell> bell_;
  bool from_gpu_;
  std::atomic<const uint64_t*> device_slots_ = nullptr;
};

enum class Presence : uint8_t {
  kAwaited,  // Not seen yet, or not reachable yet. Requests for it stay open.
  kLive,
  kLost,
};

struct PeerView {
  Presence presence = Presence::kAwaited;
  uint64_t incarnation = 0;  // Of `blocks`.
  std::string node;
  std::shared_ptr<const PeerBlocks> blocks;  // Kept after a loss: what it had answered still counts.
  bool suspect = false;
  uint64_t drain = 0;

  // Whether it is worth waiting for when it is not needed.
  bool responsive() const { return presence == Presence::kLive && !suspect; }
  kernels::Standing standing() const;
};

// For waking the server's poller.
struct Doorbell {
  ControlArea control;
  Fd eventfd;
};

struct View {
  uint64_t version = 0;
  std::vector<PeerView> peers;    // By rank of the other role.
  std::vector<PeerView> fellows;  // By FFN rank, for a member of a reduce group: the others in its domain.
  std::shared_ptr<const Doorbell> server;
  std::string trouble;  // What is down, for error messages.

  // The FFN ranks that get every routed request, even with no rows in it.
  uint64_t undrained() const;

  // Wakes whoever must act on a block that was just published for this peer.
  void wake_reader(int peer) const;
  void wake_fellows(uint64_t ranks) const;
  void wake_server() const;

  // "ffn 1 on node 'b'", "ffn 2 (not attached)"
  std::string describe(Role role, int peer) const;
  // Lists the peers for which `chosen` holds, and adds the trouble.
  std::string describe_all(Role role, const std::function<bool(int)>& chosen) const;
};

}  // namespace afdlink
