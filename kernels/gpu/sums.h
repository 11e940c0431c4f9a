// Summing a reduce group's replies to the senders that this member has been dealt. client/summer.cc is the same for the
// CPU, and says how it works.
#pragma once

#include "afdlink/kernels/gpu/inbox.h"
#include "afdlink/kernels/gpu/rows.h"

namespace afdlink::gpu {

// ---- Waiting for the other members

class FellowWait {
 public:
  AFDLINK_DEVICE explicit FellowWait(const AwaitFellows& launch)
      : launch_(launch), rank_(launch.rank), batch_(launch.batch), share_(launch.rank.share) {}

  // For every thread. A warp numbers the rows of one member's reply, or of the sum.
  AFDLINK_DEVICE void number() const {
    const uint32_t columns = share_.ffn_ranks + 1;
    for (uint32_t job = warp_in_block(); job < share_.senders * columns; job += kWarps) {
      const uint32_t turn = job / columns, column = job % columns;
      const uint64_t mask = share_.members & (column == share_.ffn_ranks ? ~uint64_t{0} : uint64_t{1} << column);
      const uint32_t tokens = mask != 0 && is_summing(turn) ? batch_.state->pickups[share_.sender(turn)].tokens : 0;
      const uint64_t first = batch_.first_summand(turn);
      const uint32_t rows = number_rows(batch_.row_writers + first, tokens, mask,
                                        batch_.summand_rows + first * columns + column, columns);
      if (lane() == 0) batch_.sums[turn].rows[column] = rows;
    }
    for (uint32_t turn = thread_index(); turn < share_.senders; turn += kThreads) {
      batch_.sums[turn].outcome = is_summing(turn) ? SumState::kOpen : SumState::kUnwanted;
      batch_.sums[turn].fellows = 0;
    }
  }

  // For one warp.
  AFDLINK_DEVICE void wait() const {
    Watch watch(rank_, *batch_.fellows, batch_.workspace, launch_.patience_ns, rank_.board->fellows.data(),
                share_.ffn_ranks);
    if (lane() == 0) store_shared(rank_.slots + SlotWords::kSumming, 1);
    for (bool open = true; open; watch.follow_view()) {
      watch.look();
      const bool late = watch.reason_to_stop() != Fault::Code::kNone;
      open = false;
      for (uint32_t turn = 0; turn < share_.senders; ++turn) open = poll(turn, late) || open;
    }
    if (lane() == 0) store_shared(rank_.slots + SlotWords::kSumming, 0);
  }

 private:
  enum class Offer : uint8_t { kNone, kHad, kAwaited, kHopeless };

  AFDLINK_DEVICE bool is_summing(uint32_t turn) const {
    const int sender = share_.sender(turn);
    return is_owed_reply(rank_, batch_, sender) && sums(rank_, batch_.state->pickups[sender], sender);
  }

  // Returns whether that sum is still open.
  AFDLINK_DEVICE bool poll(uint32_t turn, bool late) const {
    SumState& sum = batch_.sums[turn];
    if (sum.outcome != SumState::kOpen) return false;
    uint64_t had = 0;
    bool awaited = false, hopeless = false;
    for (uint32_t first = 0; first < share_.ffn_ranks; first += kWarp) {
      const Offer offer = first + lane() < share_.ffn_ranks ? poll_member(turn, first + lane()) : Offer::kNone;
      had |= ballot(offer == Offer::kHad) << first;
      awaited = any(offer == Offer::kAwaited) || awaited;
      hopeless = any(offer == Offer::kHopeless) || hopeless;
    }
    const bool open = awaited && !hopeless && !late;
    if (lane() == 0) {
      sum.fellows = had;
      sum.outcome = open ? SumState::kOpen : awaited || hopeless ? SumState::kMissed : SumState::kComplete;
    }
    sync_warp();
    return open;
  }

  AFDLINK_DEVICE Offer poll_member(uint32_t turn, int member) const {
    SumState& sum = batch_.sums[turn];
    if (member == rank_.rank || sum.rows[member] == 0) return Offer::kNone;
    if ((sum.fellows >> member & 1) != 0) return Offer::kHad;
    const PeerEntry& fellow = batch_.fellows->peers[member];
    if (fellow.slots == nullptr) return Offer::kHopeless;
    const int sender = share_.sender(turn);
    const Pickup& pickup = batch_.state->pickups[sender];
    const uint64_t block = reply_block(rank_, sender, pickup.stage);
    const uint64_t* slot = peer_slot(fellow, block);
    const bool hopeless = !is_responsive(fellow) || load_shared(fellow.slots + SlotWords::kSumming) != 0;
    if (hopeless) fence_system();  // What it offers was published first.
    const Sighting reply = read_reply(slot, pickup.sequence, pickup.incarnation);
    if (reply.version == 0) return hopeless ? Offer::kHopeless : Offer::kAwaited;
    if (reply.header.kind != Kind::kRouted || reply.header.count != sum.rows[member]) return Offer::kHopeless;
    sum.summands[member] = {slot, fellow.payloads + block * rank_.block_bytes, reply.version, reply.header.times};
    return Offer::kHad;
  }

  const AwaitFellows& launch_;
  const RankMemory& rank_;
  const BatchPlan& batch_;
  const SumShare& share_;
};

constexpr uint32_t blocks_for(const AwaitFellows& /*launch*/) { return 1; }

AFDLINK_DEVICE void run(const AwaitFellows& launch) {
  const FellowWait wait(launch);
  wait.number();
  sync_block();
  if (warp_in_block() == 0) wait.wait();
}

// ---- Adding up

constexpr RowDeal deal_rows(const Sum& launch) {
  return {launch.batch.first_summand(launch.rank.share.senders), Segment::count(launch.rank.layout.plain_row_bytes())};
}
constexpr uint32_t blocks_for(const Sum& launch) { return deal_rows(launch).blocks(); }

template <Float Type>
AFDLINK_DEVICE void sum_token(const Sum& launch, const RowDeal& deal, uint32_t turn, uint32_t token) {
  const RankMemory& rank = launch.rank;
  const BatchPlan& batch = launch.batch;
  const SumState& sum = batch.sums[turn];
  const int sender = rank.share.sender(turn);
  const Pickup& pickup = batch.state->pickups[sender];
  if (sum.outcome == SumState::kUnwanted || token >= pickup.tokens) return;
  const bool complete = sum.outcome == SumState::kComplete;
  const uint64_t index = batch.first_summand(turn) + token;
  const uint64_t writers = batch.row_writers[index] & (complete ? ~uint64_t{0} : uint64_t{1} << rank.rank);
  if (writers == 0) return;

  const uint32_t* rows = batch.summand_rows + index * (rank.share.ffn_ranks + 1);
  const uint64_t bytes = rank.layout.plain_row_bytes();
  Terms terms;
  AFDLINK_UNROLL
  for (uint32_t round = 0; round < Terms::kRounds; ++round) {
    const int member = round * kWarp + lane();
    const std::byte* block = member == rank.rank ? own_rows(rank, sender, pickup.stage) : sum.summands[member].payload;
    terms.rows[round] = (writers >> member & 1) != 0 ? block + rows[member] * bytes : nullptr;
    terms.weights[round] = 1;
  }
  std::byte* out = own_payload(rank, reply_block(rank, sender, pickup.stage)) +
                   rows[complete ? rank.share.ffn_ranks : rank.rank] * bytes;
  for (uint32_t segment = deal.first_segment(block_index()); segment < Segment::count(bytes);
       segment += deal.sharers()) {
    add_replies<Type>(terms, count_bits64(writers), bytes, segment).store(out, bytes, segment);
  }
}

// For one thread.
AFDLINK_DEVICE void post_sum(const RankMemory& rank, const BatchPlan& batch, uint32_t turn) {
  SumState& sum = batch.sums[turn];
  if (sum.outcome == SumState::kUnwanted) return;
  const bool complete = sum.outcome == SumState::kComplete;
  const uint32_t rows = sum.rows[complete ? rank.share.ffn_ranks : rank.rank];
  HeaderFields header{.ranks = complete ? sum.fellows : 0,
                      .count = rows,
                      .payload_bytes = rank.layout.reply_bytes(rows),
                      .kind = Kind::kRouted};
  fence_system();
  for (uint64_t rest = header.ranks; rest != 0; rest &= rest - 1) {
    const Summand& summand = sum.summands[lowest_bit(rest)];
    if (load_shared(summand.slot) != summand.version) return;  // That member has a newer request, so this one is over.
    sum.detail[header.detail_words++] = std::bit_cast<uint64_t>(summand.times);
  }
  if (!complete) add_to_total(&rank.counters->missed_sums, rank.share.missed_sums, 1);
  if (header.ranks != 0) add_to_total(&rank.counters->sums, rank.share.sums, 1);
  post_reply(rank, batch, rank.share.sender(turn), header, sum.detail.data(), batch.state->computed_ns);
}

template <Float Type>
AFDLINK_DEVICE void run(const Sum& launch) {
  const RowDeal deal = deal_rows(launch);
  const uint32_t row = deal.row(block_index());
  const uint32_t tokens = launch.batch.plan.max_tokens;
  if (deal.has_row(block_index())) sum_token<Type>(launch, deal, row / tokens, row % tokens);
  if (!is_last_block(&launch.batch.state->finished_blocks, blocks_for(launch))) return;
  if (thread_index() < launch.rank.share.senders) post_sum(launch.rank, launch.batch, thread_index());
  sync_block();
  if (thread_index() == 0) finish_reading(launch.rank, launch.batch.workspace);
}

}  // namespace afdlink::gpu
