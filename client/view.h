// What a rank knows of its group at one moment. Views are immutable, so the hot path reads them without a lock, and
// each keeps the memory that it points to mapped.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "afdlink/base/waiting.h"
#include "afdlink/proto/block.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

// The blocks that one peer writes for this rank, one per stage: its own if it is on this node, and otherwise a mirror.
class PeerBlocks {
 public:
  // `descriptors` are those that came with the Peer message.
  PeerBlocks(const Group& group, Role writer, int reader, Place place, std::vector<Fd>& descriptors);

  const HeaderSlot& slot(int stage) const { return slots_[stage]; }
  const std::byte* payload(int stage) const { return payloads_.data() + stage * block_bytes_; }
  uint64_t block_bytes() const { return block_bytes_; }
  // Empty for a mirror.
  const std::optional<RemoteBell>& bell() const { return bell_; }

 private:
  ControlArea control_;
  const HeaderSlot* slots_;
  uint64_t block_bytes_;
  Mapping payloads_;
  std::optional<RemoteBell> bell_;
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
};

// For waking the server's poller.
struct Doorbell {
  ControlArea control;
  Fd eventfd;
};

struct View {
  uint64_t version = 0;
  std::vector<PeerView> peers;  // By rank of the other role.
  std::shared_ptr<const Doorbell> server;
  std::string trouble;  // What is down, for error messages.

  // Wakes whoever must act on a block that was just published for this peer.
  void wake_reader(int peer) const;
  void wake_server() const;

  // "ffn 1 on node 'b'", "ffn 2 (not attached)"
  std::string describe(Role role, int peer) const;
  // Lists the peers for which `chosen` holds, and adds the trouble.
  std::string describe_all(Role role, const std::function<bool(int)>& chosen) const;
};

}  // namespace afdlink
