#include "afdlink/daemon/server/links.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "afdlink/base/socket.h"

namespace afdlink {
namespace {

constexpr Nanos kRedialAfter = 40ms;

}  // namespace

Links::Links(EventLoop& loop, Transport& transport, const Node& self, const std::string& host, Callback on_change)
    : loop_(loop),
      transport_(transport),
      self_(self),
      on_change_(std::move(on_change)),
      acceptor_(loop, listen_tcp(host + ":0"), [this](Fd socket) {
        links_.emplace_back(loop_, std::move(socket), transport_, self_, nullptr, on_change_);
      }) {}

std::string Links::address() const { return local_address(acceptor_.listener()); }

bool Links::maintain(const Roster& roster) {
  bool dropped = false;
  for (auto link = links_.begin(); link != links_.end();) {
    const std::string reason = reason_to_drop(link, roster.cluster());
    if (reason.empty()) {
      if (link->up()) setbacks_.erase(link->peer());
      ++link;
      continue;
    }
    if (!link->peer().empty()) note_setback(link->peer(), reason);
    link = links_.erase(link);
    dropped = true;
  }

  const std::set<std::string> needed = roster.neighbours();
  std::erase_if(setbacks_, [&](const auto& entry) { return !needed.contains(entry.first); });
  for (const Node& node : roster.cluster().nodes) {
    if (!needed.contains(node.name) || node.name < self_.name ||
        std::ranges::count(links_, node.name, &Link::peer) != 0) {
      continue;
    }
    const auto setback = setbacks_.find(node.name);
    if (node.connected && (setback == setbacks_.end() || now() >= setback->second.retry_at)) dial(node);
  }
  return dropped;
}

std::string Links::reason_to_drop(std::list<Link>::const_iterator link, const Cluster& cluster) const {
  if (std::string failure = link->failure(); !failure.empty() || link->peer().empty()) return failure;
  if (std::ranges::count(std::next(link), links_.end(), link->peer(), &Link::peer) != 0)
    return "the peer made a new one";
  // An accepted link may be ahead of the scheduler's news, so only the dialler judges by it.
  const auto node = std::ranges::find(cluster.nodes, link->peer(), &Node::name);
  const bool restarted = node != cluster.nodes.end() && node->incarnation != link->peer_incarnation();
  return restarted && self_.name < link->peer() ? "its server has restarted" : "";
}

void Links::dial(const Node& peer) {
  try {
    links_.emplace_back(loop_, dial_tcp(peer.address), transport_, self_, &peer, on_change_);
  } catch (const Error& error) {
    note_setback(peer.name, error.what());
  }
}

void Links::note_setback(const std::string& node, const std::string& reason) {
  Setback& setback = setbacks_[node];
  if (setback.reason != reason) spdlog::info("the link to node '{}' is down: {}", node, reason);
  setback = {reason, now() + kRedialAfter};
}

Link* Links::find_up(const std::string& node) {
  const auto found = std::ranges::find(links_, node, &Link::peer);
  return found != links_.end() && found->up() ? &*found : nullptr;
}

std::vector<Link*> Links::all_up() {
  std::vector<Link*> up;
  for (Link& link : links_) {
    if (link.up()) up.push_back(&link);
  }
  return up;
}

std::string Links::why_down(const std::string& node) const {
  const auto setback = setbacks_.find(node);
  if (setback == setbacks_.end()) return fmt::format("there is no link to node '{}' yet", node);
  return fmt::format("the link to node '{}' is down: {}", node, setback->second.reason);
}

}  // namespace afdlink
