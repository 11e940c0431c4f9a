// The life of an attention rank's request on the GPU: posting it, waiting for its replies, and finishing it.
// client/request.cc is the same for the CPU.
#pragma once

#include "afdlink/kernels/gpu/log.h"
#include "afdlink/kernels/gpu/watch.h"

namespace afdlink::gpu {

// For one thread. It replaces a request that is still open. With kind kNone, that is all that it does.
AFDLINK_DEVICE void post_request(const RankMemory& rank, const Stage& stage, HeaderFields header, uint64_t needed,
                                 uint64_t serial, const uint64_t* detail = nullptr) {
  RequestState& state = *stage.state;
  header.sequence = state.header.sequence + 1;
  header.incarnation = rank.incarnation;
  state.header = header;
  state.open = header.kind != Kind::kNone;
  state.needed = needed;
  state.serial = serial;
  store_shared(stage.awaited, state.open ? header.ranks : 0);
  publish(rank, stage.index, header, detail);
  state.times = {.started_ns = state.next_started_ns,
                 .posted_ns = clock_ns(),
                 .request = serial,
                 .layer = header.layer,
                 .count = header.count};
  for (int ffn = 0; ffn < rank.peers; ++ffn) state.reported_loss[ffn] = 0;
}

AFDLINK_DEVICE void give_up(const RankMemory& rank, const Stage& stage) {
  if (stage.state->open) post_request(rank, stage, {.ranks = stage.state->header.ranks}, 0, 0);
}

constexpr uint32_t blocks_for(const Withdraw& /*launch*/) { return 1; }

AFDLINK_DEVICE void run(const Withdraw& launch) {
  if (thread_index() != 0) return;
  if (launch.stage.state->serial == launch.serial) give_up(launch.rank, launch.stage);
  store_shared(&launch.rank.board->cancelled[launch.stage.index], 0);
}

// ---- Waiting

AFDLINK_DEVICE void number_reply_rows(const AwaitReplies& launch) {
  const RankMemory& rank = launch.rank;
  const Stage& stage = launch.stage;
  for (int column = warp_in_block(); column < static_cast<int>(stage.columns); column += kWarps) {
    const int ffn = column % rank.peers;
    const uint64_t own = uint64_t{1} << ffn;
    const uint64_t mask = column == ffn ? own : rank.reduce_groups[ffn];
    if (summer_of(mask, rank.rank) != own) continue;
    const uint32_t rows = number_rows(stage.row_readers, launch.tokens, mask, stage.reply_rows + column, stage.columns);
    if (lane() == 0) stage.state->reply_rows[column] = rows;
  }
}

AFDLINK_DEVICE bool is_sum(const HeaderFields& reply, int ffn) { return (reply.ranks & ~(uint64_t{1} << ffn)) != 0; }

AFDLINK_DEVICE bool is_well_formed(const AwaitReplies& launch, const HeaderFields& reply, int ffn) {
  const RankMemory& rank = launch.rank;
  const RequestState& state = *launch.stage.state;
  if (reply.kind != launch.kind) return false;
  if (!is_sum(reply, ffn)) return launch.kind != Kind::kRouted || reply.count == state.reply_rows[ffn];
  return rank.reduce_groups != nullptr && is_sum_of(reply, ffn, rank.reduce_groups[ffn], state.needed, rank.rank) &&
         reply.count == state.reply_rows[rank.peers + ffn];
}

// What one poll of one FFN rank comes to.
enum class Answer : uint8_t { kHad, kAwaited, kLost, kBad, kOtherContents };

AFDLINK_DEVICE Answer poll_reply(const AwaitReplies& launch, int ffn) {
  RequestState& state = *launch.stage.state;
  if ((state.header.ranks >> ffn & 1) == 0 || state.sources[ffn] != nullptr) return Answer::kHad;
  const PeerEntry& peer = state.peers[ffn];
  if (peer.slots != nullptr) {
    const Sighting reply =
        read_reply(peer_slot(peer, launch.stage.index), state.header.sequence, state.header.incarnation);
    if (reply.version != 0) {
      if (!is_well_formed(launch, reply.header, ffn)) return Answer::kBad;
      if (launch.kind == Kind::kDense && reply.shapes != launch.shapes[ffn]) return Answer::kOtherContents;
      state.reply_versions[ffn] = reply.version;
      state.replies[ffn] = reply.header;
      state.sources[ffn] = peer.payloads + launch.stage.index * launch.rank.peer_block_bytes;
      return Answer::kHad;
    }
  }
  if ((state.needed >> ffn & 1) == 0) return is_responsive(peer) ? Answer::kAwaited : Answer::kHad;
  // Each loss is raised once, so that waiting again waits for the successor.
  const bool news = standing_of(peer) == Standing::kLost && state.reported_loss[ffn] != peer.incarnation;
  return news ? Answer::kLost : Answer::kAwaited;
}

struct Outcome {
  Fault::Code code;
  uint64_t peers;
};

AFDLINK_DEVICE void forget_sources(Workspace& workspace, int peers) {
  for (int peer = lane(); peer < peers; peer += kWarp) workspace.sources[peer] = nullptr;
}

AFDLINK_DEVICE Outcome await_replies(const AwaitReplies& launch) {
  using Code = Fault::Code;
  const RankMemory& rank = launch.rank;
  RequestState& state = *launch.stage.state;
  Watch watch(rank, state, launch.stage.index, launch.timeout_ns);
  if (watch.has_failed()) return {Code::kEarlier};
  if (!state.open) return {Code::kNoRequest};
  if (state.header.kind != launch.kind || (launch.kind == Kind::kRouted && state.header.count != launch.tokens))
    return {Code::kOtherRequest};

  forget_sources(state, rank.peers);
  while (true) {
    watch.look();
    const uint64_t cancelled = load_shared(&rank.board->cancelled[launch.stage.index]);
    uint64_t awaited = 0, lost = 0, bad = 0, other = 0, summers = 0, summed = 0;
    for (int first = 0; first < rank.peers; first += kWarp) {
      const int ffn = first + lane();
      const Answer answer = ffn < rank.peers ? poll_reply(launch, ffn) : Answer::kHad;
      awaited |= ballot(answer == Answer::kAwaited) << first;
      lost |= ballot(answer == Answer::kLost) << first;
      bad |= ballot(answer == Answer::kBad) << first;
      other |= ballot(answer == Answer::kOtherContents) << first;
      summers |= ballot(ffn < rank.peers && state.sources[ffn] != nullptr && is_sum(state.replies[ffn], ffn)) << first;
    }
    for (uint64_t rest = summers; rest != 0; rest &= rest - 1) summed |= rank.reduce_groups[lowest_bit(rest)];
    summed &= state.needed & ~summers;
    awaited &= ~summed;
    lost &= ~summed;
    if ((awaited | lost | bad | other) == 0) {
      for (int ffn = lane(); ffn < rank.peers; ffn += kWarp) {
        if ((summed >> ffn & 1) != 0) state.sources[ffn] = nullptr;
      }
      if (lane() == 0) state.summers = summers, state.summed = summed, state.times.answered_ns = clock_ns();
      return {Code::kNone};
    }
    if (watch.follow_view()) {
      forget_sources(state, rank.peers);
      continue;
    }
    if (bad != 0) return {Code::kBadReply, bad};
    if (other != 0) return {Code::kOtherContents, other};
    if (lost != 0) return {Code::kLost, lost};
    if (watch.has_failed()) return {Code::kEarlier};
    if (any(cancelled == state.serial)) return {Code::kCancelled};
    if (const Code code = watch.reason_to_stop(); code != Code::kNone) return {code, awaited};
  }
}

constexpr uint32_t blocks_for(const AwaitReplies& /*launch*/) { return 1; }

AFDLINK_DEVICE void run(const AwaitReplies& launch) {
  RequestState& state = *launch.stage.state;
  if (launch.kind == Kind::kRouted) number_reply_rows(launch);
  sync_block();
  if (warp_in_block() != 0) return;

  const Outcome outcome = await_replies(launch);
  if (outcome.code != Fault::Code::kNone) forget_sources(state, launch.rank.peers);
  if (lane() != 0) return;
  state.answered = outcome.code == Fault::Code::kNone;
  if (state.answered) return;
  record_fault(launch.rank, outcome.code, launch.stage.index, [&](Fault& fault) {
    fault.layer = state.header.layer;
    fault.value = outcome.code == Fault::Code::kTimeout ? launch.timeout_ns : launch.tokens;
    if (outcome.code == Fault::Code::kBadReply || outcome.code == Fault::Code::kOtherContents) {
      const int ffn = lowest_bit(outcome.peers);
      return blame(fault, ffn, peer_slot(state.peers[ffn], launch.stage.index));
    }
    fault.peers.words[0] = outcome.peers;
    static_cast<HeaderFields&>(fault.header) = state.header;
    for (uint64_t lost = outcome.code == Fault::Code::kLost ? outcome.peers : 0; lost != 0; lost &= lost - 1) {
      state.reported_loss[lowest_bit(lost)] = state.peers[lowest_bit(lost)].incarnation;
    }
  });
}

// ---- Finishing

// A reply to the open request changes only if a successor to this rank has been answered in its place.
AFDLINK_DEVICE bool is_overwritten(const RankMemory& rank, const Stage& stage, int ffn) {
  constexpr int64_t kPatienceNs = 1'000'000'000;
  const uint64_t* slot = peer_slot(stage.state->peers[ffn], stage.index);
  fence_system();
  if (load_shared(slot) == stage.state->reply_versions[ffn]) return false;
  // A link that was made again publishes the same reply again.
  for (const int64_t deadline = clock_ns() + kPatienceNs; clock_ns() < deadline;) {
    const Sighting reply = read_header(slot, load_shared(slot));
    if (reply.version != 0) return reply.header.incarnation != rank.incarnation;
  }
  return true;
}

// For every thread of one block, after the last read of the replies. Returns whether what was read must be destroyed.
AFDLINK_DEVICE bool finish_request(const RankMemory& rank, const Stage& stage) {
  AFDLINK_SHARED uint32_t replaced;
  RequestState& state = *stage.state;
  const int ffn = thread_index();
  if (ffn == 0) replaced = 0;
  sync_block();
  if (ffn < rank.peers && state.sources[ffn] != nullptr) {
    log_reply(rank, stage, ffn);
    if (is_overwritten(rank, stage, ffn)) atomic_or(&replaced, 1U);
  }
  sync_block();
  if (ffn != 0) return replaced != 0;

  finish_reading(rank, stage.index);
  if (replaced != 0) {
    record_fault(rank, Fault::Code::kReplaced, stage.index, [](Fault&) {});
  } else if (state.answered) {
    state.open = false;
    store_shared(own_slot(rank, stage.index) + SlotWords::kClosed, state.header.sequence);
    store_shared(stage.awaited, 0);
    log_exchange(rank, stage);
  }
  return replaced != 0;
}

}  // namespace afdlink::gpu
