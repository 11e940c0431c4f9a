#include "afdlink/daemon/server/briefing.h"

#include <algorithm>

namespace afdlink {

void Briefing::update(Channel& channel, const LocalRank& rank, const Situation& situation) {
  const Claim& claim = rank.claim();
  told_.resize(claim.group.ranks(other(claim.role)));
  const std::vector<Holder> holders = situation.roster.holders(claim.group.name, other(claim.role));
  std::string trouble = situation.wiring.trouble_sending(rank);
  for (int index = 0; index < std::ssize(told_); ++index) {
    Peer peer{.rank = index};
    if (const auto holder = std::ranges::find(holders, index, &Holder::rank); holder != holders.end()) {
      peer = {index, holder->incarnation, Place::kNowhere, holder->node, holder->suspect, holder->drain};
    }
    const std::string own = update_peer(channel, rank, std::move(peer), situation);
    if (trouble.empty()) trouble = own;
  }
  report_trouble(channel, trouble);
}

std::string Briefing::update_peer(Channel& channel, const LocalRank& rank, Peer peer, const Situation& situation) {
  Told& told = told_[peer.rank];
  const auto tell = [&](Place place, uint64_t memory, int control_fd, int outbox_fd) {
    if (told.peer && told.peer->incarnation != peer.incarnation) told.memory = 0;
    const bool changed = std::exchange(told.peer, peer) != peer;
    // A peer that is out of reach for now keeps the memory that it had.
    if (place != Place::kNowhere && std::exchange(told.memory, memory) != memory) {
      peer.place = place;
      channel.send(peer, {control_fd, outbox_fd});
    } else if (changed) {
      channel.send(peer);
    }
  };

  // What this server sees for itself counts even while the scheduler is down.
  if (const std::shared_ptr<const LocalRank> local = find_rank(situation.granted, peer.incarnation)) {
    peer.suspect = local->silent;
    tell(Place::kLocal, peer.incarnation, local->control_fd(), local->outbox_fd());
    return {};
  }
  const bool remote = peer.incarnation != 0 && peer.node != situation.roster.own_node();
  const Wiring::Source source = remote ? situation.wiring.source(rank, peer.node, peer.incarnation) : Wiring::Source{};
  if (const Mirror* mirror = source.mirror) {
    tell(Place::kMirror, mirror->id(), mirror->control_fd(), mirror->outbox_fd());
  } else {
    peer.suspect = peer.suspect || situation.links.is_silent(peer.node);
    tell(Place::kNowhere, 0, -1, -1);
  }
  return source.trouble;
}

void Briefing::report_trouble(Channel& channel, const std::string& trouble) {
  if (std::exchange(trouble_, trouble) != trouble) channel.send(Trouble{trouble});
}

}  // namespace afdlink
