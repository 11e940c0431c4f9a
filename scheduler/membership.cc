#include "afdlink/scheduler/membership.h"

#include <algorithm>
#include <set>

namespace afdlink {
namespace {

constexpr const char* kReplaced = "it has been replaced by another process while it was silent";

}  // namespace

// ---- Nodes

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

void Membership::disconnect(const std::string& node, Nanos last_heard) {
  members_.at(node).node.connected = false;
  std::erase_if(waiting_, [&](const Waiting& waiting) { return waiting.node == node; });
  for (auto& [name, group] : groups_) {
    for (auto& [rank, seat] : group.seats) {
      if (seat.holder.node == node && !seat.unconfirmed_since) seat.unconfirmed_since = last_heard;
    }
  }
}

// ---- Ranks

void Membership::claim(const std::string& node, Claim claim, Nanos time) {
  claim.group = resolved(std::move(claim.group));
  check_range("the rank", claim.rank, 0, claim.group.ranks(claim.role) - 1);
  waiting_.push_back({node, std::move(claim), time});
}

void Membership::report(const std::string& node, const Report& report) {
  for (auto& [name, group] : groups_) {
    for (auto& [rank, seat] : group.seats) {
      if (seat.holder.node != node || seat.holder.incarnation != report.incarnation) continue;
      seat.holder.suspect = report.silent;
      seat.holder.cleared = report.cleared;
    }
  }
}

void Membership::release(const std::string& node, uint64_t incarnation) {
  std::erase_if(waiting_, [&](const Waiting& w) { return w.node == node && w.claim.incarnation == incarnation; });
  for (auto& [name, group] : groups_) {
    std::erase_if(group.seats, [&](const auto& entry) {
      return entry.second.holder.node == node && entry.second.holder.incarnation == incarnation;
    });
  }
}

bool Membership::is_suspect(const Seat& seat, Nanos time) const {
  return seat.holder.suspect || time - seat.unconfirmed_since.value_or(time) >= options_.silence;
}

Membership::Outcome Membership::advance(Nanos time) {
  forget_the_gone(time);
  Outcome outcome;
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    if (time < options_.opens && !waiting.claim.held) return false;
    std::optional<Obstacle> obstacle = try_grant(waiting, time, outcome);
    if (!obstacle) return true;
    if (time - waiting.since < obstacle->patience) return false;
    obstacle->refusal.incarnation = waiting.claim.incarnation;
    outcome.refused.push_back({waiting.node, std::move(obstacle->refusal)});
    return true;
  });
  if (Cluster current = cluster(time); time >= options_.opens && current != announced_) {
    outcome.changed = announced_ = current;
  }
  return outcome;
}

std::optional<Membership::Obstacle> Membership::try_grant(const Waiting& waiting, Nanos time, Outcome& outcome) {
  const Claim& claim = waiting.claim;
  if (std::ranges::count(fenced_, claim.incarnation) != 0) return Obstacle{{ErrorCode::kUnavailable, kReplaced}, 0s};
  if (std::optional<Obstacle> obstacle = enter_group(claim, time, outcome)) return obstacle;

  const Seat claimed{{claim.role, claim.rank, claim.incarnation, waiting.node, false, claim.drain, {}, claim.memory}};
  Seat& seat = groups_.at(claim.group.name).seats.try_emplace({claim.role, claim.rank}, claimed).first->second;
  if (seat.holder.incarnation == claim.incarnation) {
    seat.holder.node = waiting.node;
    seat.unconfirmed_since.reset();
    return std::nullopt;
  }
  if (claim.held) return Obstacle{{ErrorCode::kUnavailable, kReplaced}, kPatience};  // It never displaces a successor.
  if (!is_suspect(seat, time)) {
    return Obstacle{
        {ErrorCode::kUnavailable, fmt::format("{} of group '{}' is held by another process, on node '{}'",
                                              rank_name(claim.role, claim.rank), claim.group.name, seat.holder.node)},
        options_.silence + kPatience};
  }
  fence(seat, outcome);
  seat = claimed;
  return std::nullopt;
}

std::optional<Membership::Obstacle> Membership::enter_group(const Claim& claim, Nanos time, Outcome& outcome) {
  const std::string& name = claim.group.name;
  const auto owned = std::ranges::count(groups_, claim.user, [](const auto& entry) { return entry.second.user; });
  if (!groups_.contains(name) && (std::ssize(groups_) >= kMaxGroups || owned >= kMaxGroupsPerUser)) {
    return Obstacle{
        {ErrorCode::kUnavailable, fmt::format("there are too many groups: the limit is {} in all and {} for each user",
                                              kMaxGroups, kMaxGroupsPerUser)},
        0s};
  }
  Deployment& group = groups_.try_emplace(name, Deployment{claim.group, claim.user}).first->second;
  if (group.user != claim.user) {
    return Obstacle{{ErrorCode::kUnavailable, fmt::format("group '{}' belongs to user {}", name, group.user)}, 0s};
  }
  const std::optional<std::string> differs = difference(claim.group, group.spec);
  if (!differs) return std::nullopt;
  if (claim.held ||
      !std::ranges::all_of(group.seats, [&](const auto& entry) { return is_suspect(entry.second, time); })) {
    return Obstacle{{ErrorCode::kSpecMismatch, fmt::format("group '{}': {}", name, *differs)}, kPatience};
  }
  for (const auto& [rank, seat] : group.seats) fence(seat, outcome);
  group = {claim.group, claim.user};
  return std::nullopt;
}

void Membership::fence(const Seat& seat, Outcome& outcome) {
  if (fenced_.size() == kRememberedFences) fenced_.pop_front();
  fenced_.push_back(seat.holder.incarnation);
  outcome.refused.push_back({seat.holder.node, {ErrorCode::kUnavailable, kReplaced, seat.holder.incarnation}});
}

void Membership::forget_the_gone(Nanos time) {
  std::set<std::string> occupied;
  for (auto& [name, group] : groups_) {
    // Its server is back, and has had time to claim it again.
    std::erase_if(group.seats, [&](const auto& entry) {
      const Member& member = members_.at(entry.second.holder.node);
      return entry.second.unconfirmed_since && member.node.connected && time - member.joined >= options_.silence;
    });
    for (const auto& [rank, seat] : group.seats) occupied.insert(seat.holder.node);
  }
  std::erase_if(groups_, [](const auto& entry) { return entry.second.seats.empty(); });
  std::erase_if(members_,
                [&](const auto& entry) { return !entry.second.node.connected && !occupied.contains(entry.first); });
}

// ---- Draining

void Membership::drain(const Drain& drain, std::optional<uint32_t> user, uint64_t id, Nanos time) {
  if (time < options_.opens) throw Unavailable("the scheduler has only just started; try again");
  std::vector<Holder*> chosen;
  for (auto& [name, group] : groups_) {
    if (user.value_or(group.user) != group.user) continue;
    const size_t before = chosen.size();
    for (auto& [rank, seat] : group.seats) {
      if (drain.matches(name, seat.holder)) chosen.push_back(&seat.holder);
    }
    if (!drain.undo && chosen.size() > before) check_replicas_remain(group, drain, time);
  }
  if (chosen.empty()) throw Unavailable("no FFN rank of yours matches; `afdlink status` lists them");
  for (Holder* holder : chosen) holder->drain = drain.undo ? 0 : id;
}

void Membership::check_replicas_remain(const Deployment& group, const Drain& drain, Nanos time) const {
  if (!group.spec.moe)
    throw Unavailable("group '{}' has no moe, so nothing can take over its ranks' work", group.spec.name);
  const auto& placement = group.spec.moe->placement;
  std::vector<bool> served(group.spec.moe->experts);
  for (const auto& [rank, seat] : group.seats) {
    const Holder& holder = seat.holder;
    if (holder.role != Role::kFfn || holder.drain != 0 || is_suspect(seat, time) ||
        drain.matches(group.spec.name, holder))
      continue;
    for (const int id : placement[holder.rank]) served[id] = true;
  }
  for (const auto& [rank, seat] : group.seats) {
    if (!drain.matches(group.spec.name, seat.holder)) continue;
    for (const int id : placement[seat.holder.rank]) {
      if (served[id]) continue;
      throw Unavailable("ffn {} of group '{}' has the last replica of expert {}", seat.holder.rank, group.spec.name,
                        id);
    }
  }
}

Cluster Membership::cluster(Nanos time, std::optional<uint32_t> user) const {
  Cluster cluster{.scheduler_cpus = options_.scheduler_cpus, .silence_ms = options_.silence / 1ms};
  for (const auto& [name, member] : members_) cluster.nodes.push_back(member.node);
  for (const auto& [name, group] : groups_) {
    if (user.value_or(group.user) != group.user) continue;
    GroupState state{name, group.spec.attention_ranks, group.spec.ffn_ranks, {}, group.user};
    for (const auto& [rank, seat] : group.seats)
      state.holders.emplace_back(seat.holder).suspect = is_suspect(seat, time);
    cluster.groups.push_back(std::move(state));
  }
  return cluster;
}

}  // namespace afdlink
