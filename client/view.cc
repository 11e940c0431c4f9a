#include "afdlink/client/view.h"

#include "afdlink/base/bits.h"

namespace afdlink {
namespace {

Role role_of(const Claim& reader, const Peer& peer) { return peer.fellow ? reader.role : other(reader.role); }

PeerBlocks::Origin map_origin(const Claim& reader, const Peer& peer, uint64_t first, std::vector<Fd>& descriptors) {
  check_range("the number of a peer's descriptors", std::ssize(descriptors), 2, 2);
  const Role writer = role_of(reader, peer);
  const OutboxLayout layout = (peer.place == Place::kLocal ? outbox_layout : mirror_layout)(reader.group, writer);
  const Access access = reader.memory.on_gpu() ? Access::kWrite : Access::kRead;  // Not every GPU can pin less.
  PeerBlocks::Origin origin{.control = {descriptors[0].get(), layout, access},
                            .offset = first * layout.block_bytes,
                            .allocation_bytes = layout.outbox_bytes()};
  if (!peer.on_device) {
    const uint64_t blocks = peer.fellow ? layout.blocks : reader.group.stages;
    origin.payloads = Mapping(descriptors[1].get(), origin.offset, blocks * layout.block_bytes, access);
  } else if (reader.memory.on_device()) {
    origin.handle = std::move(descriptors[1]);
  } else {
    throw InvalidArgument("a rank in host memory was given a peer's device memory");
  }
  return origin;
}

uint64_t first_block_for(const Claim& reader, const Peer& peer) {
  return peer.place == Place::kLocal && !peer.fellow ? first_block(reader.group, other(reader.role), reader.rank) : 0;
}

}  // namespace

PeerBlocks::PeerBlocks(const Claim& reader, const Peer& peer, std::vector<Fd>& descriptors)
    : origin_(map_origin(reader, peer, first_block_for(reader, peer), descriptors)),
      slots_(&origin_.control.slot(first_block_for(reader, peer))),
      payloads_(origin_.payloads.data()),
      block_bytes_(mirror_layout(reader.group, role_of(reader, peer)).block_bytes),
      from_gpu_(peer.from_gpu) {
  if (peer.place == Place::kLocal) bell_.emplace(descriptors[0].get());
}

void PeerBlocks::place_on_device(const std::byte* control, const std::byte* payloads) {
  payloads_ = payloads;
  device_slots_.store(reinterpret_cast<const uint64_t*>(control + origin_.control.offset_of(slots_)));
}

kernels::Standing PeerView::standing() const {
  using kernels::Standing;
  if (presence != Presence::kLive) return presence == Presence::kLost ? Standing::kLost : Standing::kAwaited;
  if (suspect) return Standing::kSuspect;
  return drain != 0 ? Standing::kDrained : Standing::kReady;
}

uint64_t View::undrained() const {
  uint64_t ranks = 0;
  for (int ffn = 0; ffn < std::ssize(peers); ++ffn) ranks |= peers[ffn].drain == 0 ? bit(ffn) : 0;
  return ranks;
}

void View::wake_reader(int peer) const {
  const PeerView& reader = peers[peer];
  if (reader.presence != Presence::kLive) return;
  if (const std::optional<RemoteBell>& bell = reader.blocks->bell()) {
    bell->ring();
  } else {
    wake_server();
  }
}

void View::wake_fellows(uint64_t ranks) const {
  for (const int ffn : SetBits(ranks)) {
    if (fellows[ffn].presence != Presence::kLive) continue;
    if (const std::optional<RemoteBell>& bell = fellows[ffn].blocks->bell()) bell->ring();
  }
}

void View::wake_server() const {
  if (server && server->control.head().bell.sleepers.load() != 0) signal_eventfd(server->eventfd.get());
}

std::string View::describe(Role role, int peer) const {
  const PeerView& about = peers[peer];
  const std::string name = rank_name(role, peer);
  if (about.node.empty()) return name + " (not attached)";
  if (about.presence == Presence::kLive && about.suspect)
    return fmt::format("{} on node '{}' (suspect)", name, about.node);
  constexpr std::array kRemarks{" (not reachable)", "", " (lost)"};
  return fmt::format("{} on node '{}'{}", name, about.node, kRemarks[static_cast<size_t>(about.presence)]);
}

std::string View::describe_all(Role role, const std::function<bool(int)>& chosen) const {
  std::string text;
  for (int peer = 0; peer < std::ssize(peers); ++peer) {
    if (chosen(peer)) text += (text.empty() ? "" : ", ") + describe(role, peer);
  }
  return trouble.empty() ? text : fmt::format("{}; {}", text, trouble);
}

}  // namespace afdlink
