#include "afdlink/scheduler/membership.h"

#include <algorithm>
#include <set>

namespace afdlink {

void Membership::join(const Node& node, Nanos time) {
  check_name("the node's name", node.name);
  const auto known = members_.find(node.name);
  if (known == members_.end()) {
    check_range("the number of nodes", std::ssize(members_) + 1, 1, kMaxNodes);
  } else if (known->second.node.connected) {
    throw Unavailable("node '{}' already has a server (pid {}); choose another --node", node.name,
                      known->second.node.pid);
  }
  members_[node.name].joined = time;
  update(node);
  announced_.reset();  // The newcomer has heard nothing yet.
}

void Membership::update(const Node& node) {
  Node& known = members_.at(node.name).node;
  known = node;
  known.connected = true;
}

void Membership::disconnect(const std::string& node, Nanos time) {
  members_.at(node).node.connected = false;
  std::erase_if(waiting_, [&](const Waiting& waiting) { return waiting.node == node; });
  for (auto& [name, group] : groups_) {
    for (auto& [rank, seat] : group.seats) {
      if (seat.node == node && !seat.unconfirmed_since) seat.unconfirmed_since = time;
    }
  }
}

void Membership::claim(const std::string& node, Claim claim, Nanos time) {
  claim.group = resolved(std::move(claim.group));
  check_range("the rank", claim.rank, 0, claim.group.ranks(claim.role) - 1);
  waiting_.push_back({node, std::move(claim), time});
}

void Membership::release(const std::string& node, uint64_t incarnation) {
  std::erase_if(waiting_, [&](const Waiting& w) { return w.node == node && w.claim.incarnation == incarnation; });
  for (auto& [name, group] : groups_) {
    std::erase_if(group.seats,
                  [&](const auto& s) { return s.second.node == node && s.second.incarnation == incarnation; });
  }
}

Membership::Outcome Membership::advance(Nanos time) {
  forget_the_gone(time);
  Outcome outcome;
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    if (time < opens_ && !waiting.claim.held) return false;
    std::optional<Obstacle> obstacle = try_grant(waiting, time);
    if (!obstacle) return true;
    if (obstacle->passes || time - waiting.since < kPatience) return false;
    obstacle->refusal.incarnation = waiting.claim.incarnation;
    outcome.refused.push_back({waiting.node, std::move(obstacle->refusal)});
    return true;
  });
  if (Cluster current = cluster(); time >= opens_ && current != announced_) outcome.changed = announced_ = current;
  return outcome;
}

std::optional<Membership::Obstacle> Membership::try_grant(const Waiting& waiting, Nanos time) {
  const Claim& claim = waiting.claim;
  const auto unconfirmed = [](const auto& entry) { return entry.second.unconfirmed_since.has_value(); };
  const auto silent = [&](const auto& entry) {
    return time - entry.second.unconfirmed_since.value_or(time) >= kSilence;
  };

  if (!groups_.contains(claim.group.name) && std::ssize(groups_) == kMaxGroups) {
    return Obstacle{{ErrorCode::kUnavailable, fmt::format("the cluster has {} groups, the limit", kMaxGroups)}, false};
  }
  Deployment& group = groups_.try_emplace(claim.group.name, Deployment{claim.group}).first->second;
  if (const auto differs = difference(claim.group, group.spec)) {
    if (!std::ranges::all_of(group.seats, silent)) {
      return Obstacle{{ErrorCode::kSpecMismatch, fmt::format("group '{}': {}", claim.group.name, *differs)},
                      std::ranges::all_of(group.seats, unconfirmed)};
    }
    group = {claim.group};
  }

  const std::pair rank(claim.role, claim.rank);
  const auto held = group.seats.find(rank);
  if (held != group.seats.end() && held->second.incarnation != claim.incarnation && !silent(*held)) {
    return Obstacle{
        {ErrorCode::kUnavailable, fmt::format("{} of group '{}' is held by another process, on node '{}'",
                                              rank_name(claim.role, claim.rank), claim.group.name, held->second.node)},
        unconfirmed(*held)};
  }
  group.seats.insert_or_assign(rank, Seat{claim.incarnation, waiting.node});
  return std::nullopt;
}

void Membership::forget_the_gone(Nanos time) {
  std::set<std::string> occupied;
  for (auto& [name, group] : groups_) {
    std::erase_if(group.seats, [&](const auto& entry) {
      const Member& member = members_.at(entry.second.node);
      return entry.second.unconfirmed_since && member.node.connected && time - member.joined >= kSilence;
    });
    for (const auto& [rank, seat] : group.seats) occupied.insert(seat.node);
  }
  std::erase_if(groups_, [](const auto& entry) { return entry.second.seats.empty(); });
  std::erase_if(members_,
                [&](const auto& entry) { return !entry.second.node.connected && !occupied.contains(entry.first); });
}

Cluster Membership::cluster() const {
  Cluster cluster{scheduler_cpus_};
  for (const auto& [name, member] : members_) cluster.nodes.push_back(member.node);
  for (const auto& [name, group] : groups_) {
    GroupState state{name, group.spec.attention_ranks, group.spec.ffn_ranks};
    for (const auto& [rank, seat] : group.seats) {
      state.holders.push_back({rank.first, rank.second, seat.incarnation, seat.node});
    }
    cluster.groups.push_back(std::move(state));
  }
  return cluster;
}

}  // namespace afdlink
