#include "afdlink/daemon/server/roster.h"

#include <algorithm>
#include <tuple>

namespace afdlink {

void Roster::update(Cluster cluster, Nanos time) {
  const Cluster previous = std::exchange(cluster_, std::move(cluster));
  for (const GroupState& group : previous.groups) {
    for (const Holder& holder : group.holders) {
      if (!reads_in_place({}, holder) && !lost_.contains(holder.incarnation) && !is_listed(holder.incarnation)) {
        lingering_.push_back({group.name, holder, time + kLinger});
      }
    }
  }
  std::erase_if(lingering_, [&](const Lingering& old) {
    const auto succeeds = [&](const Holder& next) {
      return next.role == old.holder.role && next.rank == old.holder.rank;
    };
    // A group that has emptied may come back with another spec.
    return listed(old.group).empty() || std::ranges::any_of(listed(old.group), succeeds);
  });
  std::erase_if(lost_, [&](uint64_t incarnation) { return !is_listed(incarnation); });
}

void Roster::mark_lost(uint64_t incarnation) {
  std::erase_if(lingering_, [&](const Lingering& old) { return old.holder.incarnation == incarnation; });
  if (is_listed(incarnation)) lost_.insert(incarnation);
}

bool Roster::expire(Nanos time) {
  return std::erase_if(lingering_, [&](const Lingering& old) { return time >= old.until; }) != 0;
}

const Holder* Roster::grant_of(const Claim& claim) const {
  const std::span<const Holder> holders = listed(claim.group.name);
  const auto found = std::ranges::find(holders, claim.incarnation, &Holder::incarnation);
  return found != holders.end() && found->node == own_node_ && !lists_as_another(claim, claim.user) ? &*found : nullptr;
}

bool Roster::lists_as_another(const Claim& claim, uint32_t user) const {
  return std::ranges::any_of(cluster_.groups, [&](const GroupState& group) {
    return std::ranges::any_of(group.holders, [&](const Holder& holder) {
      return holder.incarnation == claim.incarnation && std::tie(group.name, group.user, holder.role, holder.rank) !=
                                                            std::tie(claim.group.name, user, claim.role, claim.rank);
    });
  });
}

std::vector<Holder> Roster::holders(const std::string& group, Role role) const {
  std::vector<Holder> found;
  for (const Holder& holder : listed(group)) {
    if (holder.role == role && !lost_.contains(holder.incarnation)) found.push_back(holder);
  }
  for (const Lingering& old : lingering_) {
    if (old.group == group && old.holder.role == role) found.push_back(old.holder);
  }
  return found;
}

const Holder* Roster::holder(const std::string& group, Role role, int rank) const {
  for (const Holder& holder : listed(group)) {
    if (holder.role == role && holder.rank == rank && !lost_.contains(holder.incarnation)) return &holder;
  }
  for (const Lingering& old : lingering_) {
    if (old.group == group && old.holder.role == role && old.holder.rank == rank) return &old.holder;
  }
  return nullptr;
}

std::set<std::string> Roster::neighbours() const {
  std::set<std::string> nodes;
  for (const GroupState& group : cluster_.groups) {
    for (const Role role : {Role::kAttention, Role::kFfn}) {
      const std::vector<Holder> peers = holders(group.name, other(role));
      for (const Holder& reader : group.holders) {
        if (reader.role != role || reader.node != own_node_) continue;
        for (const Holder& peer : peers) {
          if (!reads_in_place(reader.memory, peer)) nodes.insert(peer.node);
        }
      }
    }
  }
  return nodes;
}

std::span<const Holder> Roster::listed(const std::string& group) const {
  const auto found = std::ranges::find(cluster_.groups, group, &GroupState::name);
  return found == cluster_.groups.end() ? std::span<const Holder>() : found->holders;
}

bool Roster::is_listed(uint64_t incarnation) const {
  return std::ranges::any_of(cluster_.groups, [&](const GroupState& group) {
    return std::ranges::count(group.holders, incarnation, &Holder::incarnation) != 0;
  });
}

}  // namespace afdlink
