#include "afdlink/client/view.h"

namespace afdlink {
namespace {

OutboxLayout layout_at(Place place, const Group& group, Role writer) {
  return place == Place::kLocal ? outbox_layout(group, writer) : mirror_layout(group, writer);
}

int control_of(const std::vector<Fd>& descriptors) {
  check_range("the number of a peer's descriptors", std::ssize(descriptors), 2, 2);
  return descriptors[0].get();
}

}  // namespace

PeerBlocks::PeerBlocks(const Group& group, Role writer, int reader, Place place, std::vector<Fd>& descriptors)
    : control_(control_of(descriptors), layout_at(place, group, writer), Access::kRead),
      block_bytes_(mirror_layout(group, writer).block_bytes) {
  const uint64_t first = place == Place::kLocal ? first_block(group, writer, reader) : 0;
  slots_ = &control_.slot(first);
  payloads_ = Mapping(descriptors[1].get(), first * block_bytes_, group.stages * block_bytes_, Access::kRead);
  if (place == Place::kLocal) bell_.emplace(descriptors[0].get());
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
