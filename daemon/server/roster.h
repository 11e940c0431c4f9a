// Who holds each rank, as far as this server can tell. A pure state machine.
//
// Word of a loss comes by two roads. From the rank's own server it comes behind the rank's last reply, and also while
// the scheduler is down, so it is believed at once. From the scheduler it may overtake that reply, so a rank that may
// have mirrors here is kept for a moment longer.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "afdlink/base/clock.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

class Roster {
 public:
  static constexpr Nanos kLinger = 1s;

  explicit Roster(std::string own_node) : own_node_(std::move(own_node)) {}

  void update(Cluster cluster, Nanos time);
  void mark_lost(uint64_t incarnation);
  // Returns whether anything changed.
  bool expire(Nanos time);

  const Cluster& cluster() const { return cluster_; }
  const std::string& own_node() const { return own_node_; }
  // Null unless the scheduler has granted the claim, on this node.
  const Holder* grant_of(const Claim& claim) const;
  // Whether the claim's incarnation is known as another rank's, or another user's.
  bool lists_as_another(const Claim& claim, uint32_t user) const;
  std::vector<Holder> holders(const std::string& group, Role role) const;
  const Holder* holder(const std::string& group, Role role, int rank) const;  // Null if there is none.
  // Whether a rank here needs no mirror of this writer.
  bool reads_in_place(const Memory& reader, const Holder& writer) const {
    return writer.node == own_node_ && reader.reads_in_place(writer.memory);
  }
  // The nodes that have a rank which a rank here talks to through mirrors. With two domains here, this is one of them.
  std::set<std::string> neighbours() const;

 private:
  struct Lingering {
    std::string group;
    Holder holder;
    Nanos until;
  };

  std::span<const Holder> listed(const std::string& group) const;
  bool is_listed(uint64_t incarnation) const;

  std::string own_node_;
  Cluster cluster_;
  std::vector<Lingering> lingering_;
  std::set<uint64_t> lost_;  // Yet still listed.
};

}  // namespace afdlink
