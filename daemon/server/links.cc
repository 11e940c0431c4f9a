#include "afdlink/daemon/server/links.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace afdlink {

Links::Links(Network& network, Transport& transport, const Node& self, const std::string& host,
             std::function<void()> on_change)
    : network_(network),
      transport_(transport),
      self_(self),
      on_change_(std::move(on_change)),
      listener_(network.listen(Network::Scope::kCluster, host + ":0", [this](std::unique_ptr<Channel> channel) {
        if (is_operator(channel->peer_user()))
          links_.emplace_back(std::move(channel), transport_, self_, nullptr, on_change_);
      })) {}

bool Links::maintain(const Roster& roster) {
  bool dropped = false;
  for (auto link = links_.begin(); link != links_.end();) {
    const std::string reason = reason_to_drop(link, roster.cluster());
    if (reason.empty()) {
      ++link;
      continue;
    }
    if (!link->peer().empty()) {
      note_failure(link->peer(), reason);
      outages_[link->peer()].length = std::max(outages_[link->peer()].length, link->quiet());
    }
    link = links_.erase(link);
    dropped = true;
  }

  const std::set<std::string> needed = roster.neighbours();
  std::erase_if(outages_,
                [&](const auto& entry) { return !needed.contains(entry.first) || find_up(entry.first) != nullptr; });
  for (const Node& node : roster.cluster().nodes) {
    if (!needed.contains(node.name) || find_up(node.name) != nullptr) continue;
    Outage& outage = outages_[node.name];
    const bool under_way = std::ranges::count(links_, node.name, &Link::peer) != 0;
    if (self_.name <= node.name && !under_way && std::exchange(outage.may_dial, false)) dial(node);
  }
  return dropped;
}

bool Links::tick(Nanos silence) {
  for (Link& link : links_) link.tick(silence);
  bool fell_silent = false;
  for (auto& [node, outage] : outages_) {
    outage.may_dial = true;
    outage.length += kTick;
    if (outage.length >= silence && !std::exchange(outage.silent, true)) fell_silent = true;
  }
  return fell_silent;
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
    links_.emplace_back(network_.dial(Network::Scope::kCluster, peer.address), transport_, self_, &peer, on_change_);
  } catch (const Error& error) {
    note_failure(peer.name, error.what());
  }
}

void Links::note_failure(const std::string& node, const std::string& reason) {
  if (std::exchange(outages_[node].reason, reason) != reason)
    spdlog::info("the link to node '{}' is down: {}", node, reason);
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

bool Links::is_silent(const std::string& node) const {
  const auto outage = outages_.find(node);
  return outage != outages_.end() && outage->second.silent;
}

std::string Links::why_down(const std::string& node) const {
  const auto outage = outages_.find(node);
  if (outage == outages_.end() || outage->second.reason.empty())
    return fmt::format("there is no link to node '{}' yet", node);
  return fmt::format("the link to node '{}' is down: {}", node, outage->second.reason);
}

}  // namespace afdlink
