#include "afdlink/daemon/server/links.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "afdlink/base/bits.h"

namespace afdlink {

Links::Links(Network& network, std::vector<Transport*> transports, int pollers, const Node& self,
             const std::string& listen, std::function<void()> on_change, OnTool on_tool)
    : network_(network),
      transports_(std::move(transports)),
      pollers_(pollers),
      self_(self),
      on_change_(std::move(on_change)),
      on_tool_(std::move(on_tool)),
      trials_(network, self),
      callers_(
          [this](Caller& caller, const Message& message, auto&) {
            if (!is_operator(caller.user))
              throw Unavailable("the servers of a cluster must run as one user, and answer only that user and root");
            std::visit(Overloaded{[&](const LinkHello& hello) { on_hello(caller, hello); },
                                  [&](const Survey& survey) { on_survey(caller, survey); },
                                  [&](const auto&) { pass_on(caller, message); }},
                       message);
          },
          [](const Caller&, const std::string&) {}),
      listener_(network.listen(Network::Scope::kCluster, listen,
                               [this](auto channel) { callers_.accept(std::move(channel)); })) {}

// ---- Callers

void Links::on_hello(Caller& caller, const LinkHello& hello) {
  check_name("the node's name", hello.node);
  check_range("a link's number of connections", std::ssize(hello.addresses), 1, kMaxRails);
  Transport& transport = transport_named(hello.transport);
  if (hello.trial) return trials_.accept(take(caller), transport, hello);
  links_.emplace_back(take(caller), transport, self_, on_change_).accept(hello);
  on_change_();
}

void Links::on_survey(Caller& caller, const Survey& survey) {
  check_range("the rail", survey.rail, 0, std::ssize(self_.rails) - 1);
  const std::string& name = self_.rails[survey.rail].transport;
  const auto first = std::ranges::find(self_.rails, name, &RailState::transport) - self_.rails.begin();
  const std::shared_ptr<Channel> tool = take(caller);
  tool->open([](const Message& message, auto&) { kUnexpected(message); }, [](const std::string&) {});
  trials_.start(survey.peer, transport_named(name), bit(static_cast<int>(survey.rail - first)), Gauge::Task::kMeasure,
                [tool](const Measurement& measurement) { tool->send(measurement); });
}

void Links::pass_on(Caller& caller, const Message& message) {
  on_tool_(message, caller.channel);
  if (!caller.channel) callers_.drop(caller, "");
}

std::unique_ptr<Channel> Links::take(Caller& caller) {
  std::unique_ptr<Channel> channel = std::move(caller.channel);
  callers_.drop(caller, "");
  return channel;
}

// ---- Transports and rails

Transport& Links::transport_named(const std::string& name) const {
  const auto found = std::ranges::find(transports_, name, &Transport::name);
  if (found == transports_.end()) throw Unavailable("node '{}' does not use that transport", self_.name);
  return **found;
}

std::vector<Transport*> Links::shared_with(const Node& peer) const {
  std::vector<Transport*> shared = transports_;
  std::erase_if(shared, [&](const Transport* own) {
    return std::ranges::count(peer.rails, own->name(), &RailState::transport) == 0;
  });
  return shared;
}

void Links::follow(const Cluster& cluster) {
  std::erase_if(known_, [&](const auto& entry) {
    const auto node = std::ranges::find(cluster.nodes, entry.first, &Node::name);
    if (node == cluster.nodes.end()) return std::ranges::count(links_, entry.first, &Link::peer) == 0;
    return node->incarnation != entry.second.incarnation;
  });
  for (const Node& node : cluster.nodes) {
    Known& known = known_[node.name];
    known.incarnation = node.incarnation;
    std::vector<RailState> rails = node.rails;
    rails.insert(rails.end(), self_.rails.begin(), self_.rails.end());
    if (std::exchange(known.rails, rails) != rails) known.route.reconsider();
  }
}

void Links::learn_from(const Link& dropped, const std::string& reason, Nanos silence) {
  const auto known = known_.find(dropped.peer());
  if (known == known_.end()) return;
  PeerRoute& route = known->second.route;
  if (dropped.stalled()) route.note_stall(dropped.age(), silence);
  if (dropped.unreachable() != 0 && &dropped.transport() == transports_[0]) route.avoid(dropped.unreachable(), reason);
}

void Links::dial(const Node& peer) {
  ++dials_;
  try {
    const std::vector<Transport*> shared = shared_with(peer);
    if (shared.empty()) {
      throw Unavailable("nodes '{}' and '{}' use different transports; start both with the same --transport",
                        self_.name, peer.name);
    }
    std::vector<RailMask> working(shared.size());
    std::ranges::transform(shared, working.begin(), &Transport::working_rails);
    const auto [transport, connections] = known_[peer.name].route.choose(working, pollers_);
    links_.emplace_back(network_.dial(Network::Scope::kCluster, peer.address), *shared[transport], self_, on_change_)
        .dial(peer, connections, false);
  } catch (const Error& error) {
    note_failure(peer.name, error.what());
  }
}

void Links::seek_better(const Link& link, const Node& peer) {
  Transport& best = *transports_[0];
  const RailMask missing = best.working_rails() & ~(&link.transport() == &best ? link.rails() : 0);
  if (missing == 0 || std::ranges::count(shared_with(peer), &best) == 0 || !known_[peer.name].route.trial_due(kTick))
    return;
  ++rail_trials_;
  trials_.start(peer, best, missing, Gauge::Task::kCheck, [this, name = peer.name](const Measurement& result) {
    if (known_.contains(name)) known_[name].route.end_trial(result.failure.empty());
  });
}

void Links::announce(const Link& link) {
  if (link.peer().empty()) return;
  const LinkState state = link.state();
  const std::string& why = known_[link.peer()].route.why_avoided();
  const std::string cause = why.empty() ? "`afdlink doctor` tells why" : why;
  if (&link.transport() != transports_[0]) {
    spdlog::warn("FALLING BACK TO TCP for node '{}', which is far slower than RDMA: {}", link.peer(), cause);
  } else if ((link.transport().working_rails() & ~link.rails()) != 0) {
    spdlog::warn("the link to node '{}' is up, but only on {}: {}", link.peer(), fmt::join(state.rails, ", "), cause);
  } else {
    spdlog::info("the link to node '{}' is up, over {} on {}", link.peer(), state.transport,
                 fmt::join(state.rails, ", "));
  }
}

// ---- Keeping links

bool Links::maintain(const Roster& roster) {
  follow(roster.cluster());
  bool dropped = false;
  for (auto link = links_.begin(); link != links_.end();) {
    const std::string reason = reason_to_drop(link, roster.cluster());
    if (reason.empty()) {
      if (link->up() && !std::exchange(link->announced, true)) announce(*link);
      ++link;
      continue;
    }
    if (!link->peer().empty()) {
      drops_ += link->announced ? 1 : 0;
      stalls_ += link->stalled() ? 1 : 0;
      learn_from(*link, reason, roster.cluster().silence_ms * 1ms);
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

bool Links::tick(const Cluster& cluster) {
  const Nanos silence = cluster.silence_ms * 1ms;
  callers_.tick();
  trials_.tick(silence);
  bool changed = false;
  for (Link& link : links_) {
    changed = link.tick(silence, known_[link.peer()].route.patience(silence)) || changed;
    const auto peer = std::ranges::find(cluster.nodes, link.peer(), &Node::name);
    if (link.dialled() && link.up() && peer != cluster.nodes.end()) seek_better(link, *peer);
  }
  for (auto& [node, outage] : outages_) {
    outage.may_dial = true;
    outage.length += kTick;
    if (outage.length >= silence && !std::exchange(outage.silent, true)) changed = true;
  }
  return changed;
}

std::string Links::reason_to_drop(std::list<Link>::const_iterator link, const Cluster& cluster) const {
  if (std::string failure = link->failure(); !failure.empty() || link->peer().empty()) return failure;
  if (std::ranges::count(std::next(link), links_.end(), link->peer(), &Link::peer) != 0)
    return "the peer made a new one";
  const auto known = known_.find(link->peer());
  if (link->dialled() && known != known_.end() && known->second.route.improved()) return "another rail works again";
  // An accepted link may be ahead of the scheduler's news, so only the dialler judges by it.
  const auto node = std::ranges::find(cluster.nodes, link->peer(), &Node::name);
  const bool restarted = node != cluster.nodes.end() && node->incarnation != link->peer_incarnation();
  return restarted && self_.name < link->peer() ? "its server has restarted" : "";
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

void Links::add_series(SeriesList& series) const {
  series.counter("link_dials_total", "Attempts to make a link, retries included", {}, dials_);
  series.counter("link_drops_total", "Links that were up and ended", {}, drops_);
  series.counter("link_stalls_total", "Links that ended because a write did not finish", {}, stalls_);
  series.counter("rail_trials_total", "Test transfers to learn whether a rail is back", {}, rail_trials_);
  series.gauge("links_down", "Nodes that a rank here needs and that have no link", {}, outages_.size());
}

}  // namespace afdlink
