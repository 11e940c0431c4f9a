// Keeps one rank told where its peers are.
#pragma once

#include <optional>

#include "afdlink/daemon/server/wiring.h"

namespace afdlink {

class Briefing {
 public:
  struct Situation {
    const Roster& roster;
    const Wiring& wiring;
    const Links& links;
    const LocalRanks& granted;
    const LocalRanks& departed;
  };

  // Sends whatever differs from what the rank was last told.
  void update(Channel& channel, LocalRank& rank, const Situation& situation);
  void report_trouble(Channel& channel, const std::string& trouble);

 private:
  struct Told {
    std::optional<Peer> peer;  // Without its place.
    uint64_t memory = 0;       // A mirror's id, or a local rank's incarnation.
  };

  void update_fellows(Channel& channel, const LocalRank& rank, const Situation& situation);
  // Returns what keeps that peer out of reach, if anything.
  std::string update_peer(Channel& channel, const LocalRank& rank, Peer peer, bool in_place,
                          const Situation& situation);

  std::vector<Told> told_;
  std::map<int, Told> told_of_fellows_;
  std::optional<std::string> trouble_;
};

}  // namespace afdlink
