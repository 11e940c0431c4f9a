#include "afdlink/client/view.h"

namespace afdlink {
namespace {

OutboxLayout layout_at(Place place, const Group& group, Role writer) {
  return place == Place::kLocal ? outbox_layout(group, writer) : mirror_layout(group, writer);
}

int control_of(Place place, const std::vector<Fd>& descriptors) {
  const int64_t expected = place == Place::kLocal ? 3 : 2;
  check_range("the number of a peer's descriptors", std::ssize(descriptors), expected, expected);
  return descriptors[0].get();
}

}  // namespace

PeerBlocks::PeerBlocks(const Group& group, Role writer, int reader, Place place, std::vector<Fd>& descriptors)
    : control_(control_of(place, descriptors), layout_at(place, group, writer), Access::kRead),
      block_bytes_(mirror_layout(group, writer).block_bytes) {
  const uint64_t first = place == Place::kLocal ? first_block(group, writer, reader) : 0;
  slots_ = &control_.slot(first);
  payloads_ = Mapping(descriptors[1].get(), first * block_bytes_, group.stages * block_bytes_, Access::kRead);
  if (place == Place::kLocal) eventfd_ = std::move(descriptors[2]);
}

void View::wake_reader(int peer) const {
  const PeerView& reader = peers[peer];
  if (reader.presence != Presence::kLive) return;
  if (reader.blocks->is_mirror()) {
    wake_server();
  } else {
    reader.blocks->bell().ring();
  }
}

void View::wake_server() const {
  if (server) Bell{&server->control.head().sleepers, server->eventfd.get()}.ring();
}

std::string View::describe(Role role, int peer) const {
  const PeerView& about = peers[peer];
  const std::string name = rank_name(role, peer);
  if (about.node.empty()) return name + " (not attached)";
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
