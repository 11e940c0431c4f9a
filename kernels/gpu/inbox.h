// An FFN rank's requests on the GPU: forming a lockstep batch, and posting its replies. client/inbox.cc is the same for
// the CPU, and also forms the batches that Adopt takes over.
#pragma once

#include "afdlink/kernels/gpu/launches.h"
#include "afdlink/kernels/gpu/watch.h"

namespace afdlink::gpu {

AFDLINK_DEVICE uint64_t reply_block(const RankMemory& rank, int sender, uint32_t stage) {
  return static_cast<uint64_t>(sender) * rank.stages + stage;
}

// Whether this rank's rows for the sender wait in `own_rows`, to be summed with those of its reduce group.
AFDLINK_DEVICE bool sums(const RankMemory& rank, const Pickup& pickup, int sender) {
  return rank.share.senders != 0 && pickup.mirrored && summer_of(rank.share.members, sender) >> rank.rank == 1;
}
AFDLINK_DEVICE std::byte* own_rows(const RankMemory& rank, int sender, uint32_t stage) {
  return rank.share.own_rows + reply_block(rank, rank.share.turn(sender), stage) * rank.block_bytes;
}

// ---- Taking a request, and replying to it. Each is for one thread.

AFDLINK_DEVICE void take(const RankMemory& rank, const BatchPlan& batch, const BatchIndex& index, int sender,
                         const Pickup& pickup) {
  batch.state->pickups[sender] = pickup;
  batch.state->sources[sender] = pickup.payload;
  batch.state->malformed[sender] = 0;
  index.live()[sender] = pickup.sequence != 0;
  batch.plan.blocks[sender] = {};
  if (sender == 0) batch.state->taken_ns = clock_ns();
  if (pickup.sequence == 0) return;
  const uint64_t block = reply_block(rank, sender, pickup.stage);
  std::byte* reply = sums(rank, pickup, sender) ? own_rows(rank, sender, pickup.stage) : own_payload(rank, block);
  batch.plan.blocks[sender] = {reinterpret_cast<const char*>(pickup.payload + rank.layout.rows_offset(pickup.tokens)),
                               reinterpret_cast<char*>(reply), static_cast<int32_t>(pickup.tokens), 0};
  SenderState& known = batch.senders[block];
  known.current = pickup.incarnation + pickup.sequence;
  known.due_ns = 0;
  // The sender's predecessor may only be frozen, halfway through the old reply. It must be able to tell.
  if (known.replied_to != pickup.incarnation) publish(rank, block, {});
  known.replied_to = pickup.incarnation;
}

// False if the sender is not in the batch, has been answered, or has a newer request taken.
AFDLINK_DEVICE bool is_owed_reply(const RankMemory& rank, const BatchPlan& batch, int sender) {
  const Pickup& pickup = batch.state->pickups[sender];
  return pickup.sequence != 0 &&
         batch.senders[reply_block(rank, sender, pickup.stage)].current == pickup.incarnation + pickup.sequence;
}

// `header.ranks` are its other contributors. Whatever has passed since `computed_ns` counts as time in the queue.
AFDLINK_DEVICE void post_reply(const RankMemory& rank, const BatchPlan& batch, int sender, HeaderFields header,
                               const uint64_t* detail = nullptr, int64_t computed_ns = clock_ns()) {
  if (!is_owed_reply(rank, batch, sender)) return;
  Pickup& pickup = batch.state->pickups[sender];
  header.sequence = pickup.sequence;
  header.incarnation = pickup.incarnation;
  header.layer = batch.state->layer;
  header.ranks |= uint64_t{1} << rank.rank;
  header.times = {pickup.wire_ns, ShortSpan(pickup.queued_ns + clock_ns() - computed_ns),
                  ShortSpan(computed_ns - batch.state->taken_ns)};
  const uint64_t block = reply_block(rank, sender, pickup.stage);
  publish(rank, block, header, detail);
  store_shared(own_slot(rank, block) + SlotWords::kAnswered, ticket(header));
  pickup.sequence = 0;
}

constexpr uint32_t blocks_for(const Adopt& /*launch*/) { return 1; }

AFDLINK_DEVICE void run(const Adopt& launch) {
  static_assert(kMaxPeers <= kThreads);
  const int sender = thread_index();
  if (sender < launch.rank.peers) take(launch.rank, launch.batch, launch.index, sender, launch.pickups[sender]);
  sync_block();
  if (sender != 0) return;
  launch.index.layer() = launch.batch.state->layer = launch.layer;
  // Until it sees the second, the host keeps both the pickups and their view.
  store_shared(&launch.rank.board->in_use[launch.batch.workspace], launch.view_version);
  fence_system();
  store_shared(&launch.rank.board->adopted[launch.batch.workspace], launch.number);
}

// ---- Forming a lockstep batch. One warp does it, and lane l looks after senders l, l + kWarp, and so on.

class Selector {
 public:
  AFDLINK_DEVICE explicit Selector(const Select& launch)
      : launch_(launch), rank_(launch.rank), state_(*launch.batch.state) {}

  AFDLINK_DEVICE void run() {
    Fault::Code code = await_requests();
    // A caller that names its layers loses nothing by an empty batch: it comes round to that layer again.
    const bool harmless = code == Fault::Code::kMapping && !launch_.any_layer;
    const int32_t layer = code == Fault::Code::kNone && launch_.any_layer ? oldest_layer() : launch_.layer;
    if (code == Fault::Code::kNone) {
      code = check_contents(layer);
    } else if (!harmless) {
      report(code);
    }
    take_requests(layer, code == Fault::Code::kNone);
    if (lane() == 0) launch_.index.layer() = state_.layer = layer;
  }

 private:
  AFDLINK_DEVICE SenderState& known(int sender, uint32_t stage) const {
    return launch_.batch.senders[reply_block(rank_, sender, stage)];
  }
  AFDLINK_DEVICE bool has_offer(int sender) const { return state_.offers[sender].kind != Kind::kNone; }
  AFDLINK_DEVICE bool is_present(int sender) const {
    return launch_.wanted.has(sender) && standing_of(state_.peers[sender]) != Standing::kLost;
  }

  AFDLINK_DEVICE void forget_offers() {
    for (int sender = lane(); sender < rank_.peers; sender += kWarp) {
      state_.offers[sender].kind = Kind::kNone;
      state_.offer_versions[sender] = 0;
    }
  }

  // Keeps the sender's offer up to date: its open request on this stage, if that has not been taken.
  AFDLINK_DEVICE void poll(int sender, int64_t time) {
    const PeerEntry& peer = state_.peers[sender];
    if (!launch_.wanted.has(sender) || !is_live(peer)) return;
    const uint64_t* slot = peer_slot(peer, launch_.stage);
    const uint64_t version = load_shared(slot);
    const uint64_t sequence = load_shared(slot + SlotWords::kHeader);
    const uint64_t taken = load_shared(own_slot(rank_, reply_block(rank_, sender, launch_.stage)) + SlotWords::kTaken);
    if (version == state_.offer_versions[sender]) return;
    state_.offers[sender].kind = Kind::kNone;
    if (peer.incarnation + sequence == taken) return;

    const Sighting request = read_header(slot, version);
    const HeaderFields& header = request.header;
    state_.offer_versions[sender] = request.version;
    const bool open = request.version != 0 && !request.closed && ticket(header) != taken &&
                      (header.kind == Kind::kRouted || header.kind == Kind::kDense) &&
                      header.incarnation == peer.incarnation && (header.ranks >> rank_.rank & 1) != 0;
    if (!open) return;
    state_.offers[sender] = header;
    state_.offer_shapes[sender] = request.shapes;
    SenderState& own = known(sender, launch_.stage);
    if (own.seen != ticket(header)) own = {own.current, own.replied_to, ticket(header), time, 0};
  }

  // Whether the sender waits for a request on another stage that an earlier batch has left behind. It then sends
  // nothing here, so a caller that steps through its layers must not wait for it.
  AFDLINK_DEVICE bool is_held_up(int sender) const {
    const PeerEntry& peer = state_.peers[sender];
    if (launch_.any_layer || !launch_.wanted.has(sender) || !is_live(peer)) return false;
    for (int stage = 0; stage < rank_.stages; ++stage) {
      const SenderState& other = known(sender, stage);
      if (stage == launch_.stage || other.due_ns == 0) continue;
      const uint64_t* slot = peer_slot(peer, stage);
      const uint64_t sequence = load_shared(slot + SlotWords::kHeader);
      if (peer.incarnation + sequence == other.seen && load_shared(slot + SlotWords::kClosed) != sequence) return true;
    }
    return false;
  }

  AFDLINK_DEVICE bool is_missing(int sender) const {
    return is_present(sender) && (launch_.named_senders || is_responsive(state_.peers[sender])) && !has_offer(sender);
  }

  AFDLINK_DEVICE Fault::Code await_requests() {
    Watch watch(rank_, state_, launch_.batch.workspace, launch_.timeout_ns);
    forget_offers();
    while (!watch.has_failed()) {
      watch.look();
      const int64_t time = clock_ns();
      bool present = false, heard = false, missing = false, due = false;
      for (int sender = lane(); sender < rank_.peers; sender += kWarp) {
        poll(sender, time);
        const bool held_up = !has_offer(sender) && is_held_up(sender);
        const int64_t due_ns = has_offer(sender) ? known(sender, launch_.stage).due_ns : 0;
        present = present || is_present(sender);
        heard = heard || has_offer(sender) || held_up;
        missing = missing || (is_missing(sender) && !held_up);
        due = due || (due_ns != 0 && time >= due_ns);
      }
      if (watch.follow_view()) {
        forget_offers();
        continue;
      }
      if (any(due) || (any(heard) && !any(missing))) return Fault::Code::kNone;
      if (launch_.named_senders && !any(present)) return Fault::Code::kLost;
      if (const Fault::Code code = watch.reason_to_stop(); code != Fault::Code::kNone) return code;
    }
    return Fault::Code::kEarlier;
  }

  AFDLINK_DEVICE void report(Fault::Code code) const {
    sync_warp();
    if (lane() != 0) return;
    record_fault(rank_, code, launch_.stage, [&](Fault& fault) {
      fault.value = launch_.timeout_ns;
      bool heard = false;
      for (int sender = 0; sender < rank_.peers; ++sender) heard = heard || has_offer(sender);
      for (int sender = 0; sender < rank_.peers; ++sender) {
        if (heard ? is_missing(sender) : launch_.wanted.has(sender)) fault.peers.add(sender);
      }
    });
  }

  AFDLINK_DEVICE int32_t oldest_layer() const {
    int64_t oldest = INT64_MAX;
    int32_t layer = 0;
    for (int sender = lane(); sender < rank_.peers; sender += kWarp) {
      if (!has_offer(sender) || known(sender, launch_.stage).seen_ns >= oldest) continue;
      oldest = known(sender, launch_.stage).seen_ns;
      layer = state_.offers[sender].layer;
    }
    return shuffle(layer, lowest_bit(ballot(oldest == least(oldest))));
  }

  // If a request does not suit the destination, the call takes none, so that a call with another can.
  AFDLINK_DEVICE Fault::Code check_contents(int32_t layer) const {
    int32_t unsuited = kMaxPeers;
    for (int sender = lane(); sender < rank_.peers && unsuited == kMaxPeers; sender += kWarp) {
      const HeaderFields& offer = state_.offers[sender];
      if (!has_offer(sender) || offer.layer != layer) continue;
      const bool fits = launch_.kind == Kind::kRouted
                            ? offer.count <= static_cast<uint32_t>(launch_.batch.plan.max_tokens)
                            : state_.offer_shapes[sender] == launch_.shapes[sender];
      if (offer.kind != launch_.kind || !fits) unsuited = sender;
    }
    unsuited = least(unsuited);
    if (unsuited == kMaxPeers) return Fault::Code::kNone;
    if (lane() == 0) {
      record_fault(rank_, Fault::Code::kOtherContents, launch_.stage, [&](Fault& fault) {
        fault.layer = layer;
        blame(fault, unsuited, peer_slot(state_.peers[unsuited], launch_.stage));
      });
    }
    return Fault::Code::kOtherContents;
  }

  AFDLINK_DEVICE void take_requests(int32_t layer, bool taking) {
    // Those that were left behind before go first, so that a cap on the rows starves nobody.
    uint64_t tokens = 0;
    uint32_t chosen = 0;  // A bit for each of this lane's senders.
    for (int pass = 0; pass < 2 && taking; ++pass) {
      for (int first = 0; first < rank_.peers; first += kWarp) {
        const int sender = first + lane();
        const bool turn = sender < rank_.peers && has_offer(sender) && state_.offers[sender].layer == layer &&
                          (known(sender, launch_.stage).due_ns != 0) == (pass == 0);
        const uint32_t sum = running_sum(turn && launch_.kind == Kind::kRouted ? state_.offers[sender].count : 0);
        if (turn && tokens + sum <= launch_.most_tokens) chosen |= 1U << first / kWarp;
        tokens += shuffle(sum, kWarp - 1);
      }
    }

    const int64_t time = clock_ns();
    for (int sender = lane(); sender < rank_.peers; sender += kWarp) {
      const HeaderFields& offer = state_.offers[sender];
      SenderState& own = known(sender, launch_.stage);
      Pickup pickup{};
      if ((chosen >> sender / kWarp & 1) != 0) {
        pickup = pickup_of(offer, state_.peers[sender].payloads + launch_.stage * rank_.peer_block_bytes, launch_.stage,
                           time - own.seen_ns);
        store_shared(own_slot(rank_, reply_block(rank_, sender, launch_.stage)) + SlotWords::kTaken, ticket(offer));
      } else if (taking && has_offer(sender) && (own.due_ns == 0 || offer.layer == layer)) {
        // A caller that names its layers reaches this one by itself.
        own.due_ns = offer.layer == layer ? time : launch_.any_layer ? time + launch_.catch_up_ns : INT64_MAX;
      }
      take(rank_, launch_.batch, launch_.index, sender, pickup);
    }
  }

  const Select& launch_;
  const RankMemory& rank_;
  BatchMemory& state_;
};

constexpr uint32_t blocks_for(const Select& /*launch*/) { return 1; }

AFDLINK_DEVICE void run(const Select& launch) {
  if (warp_in_block() == 0) Selector(launch).run();
}

}  // namespace afdlink::gpu
