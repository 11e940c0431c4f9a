#include "afdlink/daemon/server/briefing.h"

#include <algorithm>

#include "afdlink/base/bits.h"

namespace afdlink {

void Briefing::update(Channel& channel, LocalRank& rank, const Situation& situation) {
  const Claim& claim = rank.claim();
  told_.resize(claim.group.ranks(other(claim.role)));
  const std::vector<Holder> holders = situation.roster.holders(claim.group.name, other(claim.role));
  std::string trouble = situation.wiring.trouble_sending(rank);
  for (int index = 0; index < std::ssize(told_); ++index) {
    Peer peer{.rank = index};
    const auto holder = std::ranges::find(holders, index, &Holder::rank);
    const bool in_place = holder == holders.end() || situation.roster.reads_in_place(claim.memory, *holder);
    // The roster keeps a rank that has left for as long as its mirrors need, which does not concern those without one.
    if (holder != holders.end() && !(in_place && find_rank(situation.departed, holder->incarnation))) {
      peer = {index, holder->incarnation, Place::kNowhere, holder->node, holder->suspect, holder->drain};
    }
    const std::string own = update_peer(channel, rank, std::move(peer), in_place, situation);
    if (trouble.empty()) trouble = own;
  }
  update_fellows(channel, rank, situation);
  report_trouble(channel, trouble);
  for (int count = rank.order_mirror_memory(); count > 0; --count) channel.send(MirrorMemory{});
}

void Briefing::update_fellows(Channel& channel, const LocalRank& rank, const Situation& situation) {
  const Claim& claim = rank.claim();
  for (const int index : SetBits(fellows_of(claim.group, claim.role, claim.rank))) {
    Peer peer{.rank = index, .fellow = true};
    const std::shared_ptr<const LocalRank> fellow = find_ffn(situation.granted, claim.group.name, index);
    if (fellow && claim.memory.reads_in_place(fellow->claim().memory)) peer.incarnation = fellow->claim().incarnation;
    update_peer(channel, rank, std::move(peer), true, situation);
  }
}

std::string Briefing::update_peer(Channel& channel, const LocalRank& rank, Peer peer, bool in_place,
                                  const Situation& situation) {
  Told& told = peer.fellow ? told_of_fellows_[peer.rank] : told_[peer.rank];
  const auto tell = [&](Place place, uint64_t memory, int control_fd, int outbox_fd, bool on_device) {
    if (told.peer && told.peer->incarnation != peer.incarnation) told.memory = 0;
    const bool changed = std::exchange(told.peer, peer) != peer;
    // A peer that is out of reach for now keeps the memory that it had.
    if (place != Place::kNowhere && std::exchange(told.memory, memory) != memory) {
      peer.place = place;
      peer.on_device = on_device;
      channel.send(peer, {control_fd, outbox_fd});
    } else if (changed) {
      channel.send(peer);
    }
  };

  // What this server sees for itself counts even while the scheduler is down.
  const std::shared_ptr<const LocalRank> local = find_rank(situation.granted, peer.incarnation);
  if (local) peer.suspect = local->silent;
  if (local && in_place) {
    const Memory& memory = local->claim().memory;
    peer.from_gpu = memory.on_gpu();
    tell(Place::kLocal, peer.incarnation, local->control_fd(), local->outbox_fd(), memory.on_device());
    return {};
  }
  const Wiring::Source source =
      in_place ? Wiring::Source{} : situation.wiring.source(rank, peer.node, peer.incarnation);
  if (const Mirror* mirror = source.mirror) {
    tell(Place::kMirror, mirror->id(), mirror->control_fd(), mirror->outbox_fd(), mirror->on_device());
  } else {
    peer.suspect = peer.suspect || situation.links.is_silent(peer.node);
    tell(Place::kNowhere, 0, -1, -1, false);
  }
  return source.trouble;
}

void Briefing::report_trouble(Channel& channel, const std::string& trouble) {
  if (std::exchange(trouble_, trouble) != trouble) channel.send(Trouble{trouble});
}

}  // namespace afdlink
