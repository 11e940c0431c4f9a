// permute and reduce: the FFN side of a routed exchange.
//
// A token has each expert at most once, so one 32-bit mask per (tile, expert) says which of a tile's tokens chose that
// expert. A row's place is then the expert's offset, plus the bits of the earlier tiles, plus the lower bits of its
// own. That needs no sort, and does not depend on the order in which threads run.
#pragma once

#include "afdlink/kernels/gpu/inbox.h"
#include "afdlink/kernels/gpu/rows.h"

namespace afdlink::gpu {

// ---- Plan: a block per tile marks its tokens, and the last one adds up.

constexpr uint32_t blocks_for(const Plan& launch) { return launch.rank.peers * launch.batch.tiles_per_sender(); }

AFDLINK_DEVICE uint64_t first_column(const BatchPlan& batch, uint32_t tile) {
  return uint64_t{tile} * (batch.plan.experts + 1);
}

AFDLINK_DEVICE void mark_tile(const RankMemory& rank, const BatchPlan& batch, uint32_t tile) {
  const afdlink_plan& plan = batch.plan;
  const uint32_t topk = plan.topk;
  const uint32_t experts = plan.experts;
  const uint32_t sender = tile / batch.tiles_per_sender();
  const uint32_t first_token = tile % batch.tiles_per_sender() * kTileTokens;
  const Pickup& pickup = batch.state->pickups[sender];
  uint32_t* masks = batch.masks + first_column(batch, tile);
  for (uint32_t column = thread_index(); column <= experts; column += kThreads) masks[column] = 0;
  uint64_t* writers = sums(rank, pickup, sender)
                          ? batch.row_writers + batch.first_summand(rank.share.turn(sender)) + first_token
                          : nullptr;
  if (writers != nullptr && thread_index() < kTileTokens && first_token + thread_index() < pickup.tokens)
    writers[thread_index()] = 0;
  sync_block();

  for (uint32_t i = thread_index(); i < kTileTokens * topk && first_token + i / topk < pickup.tokens; i += kThreads) {
    // Loaded exactly once: the sender may be rewriting it.
    const auto* sent = reinterpret_cast<const uint64_t*>(pickup.payload) + uint64_t{first_token} * topk;
    const auto route = std::bit_cast<Route>(load_shared(sent + i));
    const bool own = route.ffn_rank == rank.rank;
    const int64_t pick = afdlink_plan_pick(&plan, sender, first_token, i);
    plan.local_ids[pick] = own ? route.local_expert : -1;
    plan.weights[pick] = own ? route.weight : 0;
    if (writers != nullptr) atomic_or(&writers[i / topk], route.mask() & rank.share.members);
    if (!own) continue;
    const uint32_t token_bit = 1U << i / topk;
    if (route.local_expert >= experts || (atomic_or(&masks[route.local_expert], token_bit) & token_bit) != 0) {
      atomic_or(&batch.state->malformed[sender], 1U);
    }
    atomic_or(&masks[experts], token_bit);
  }
}

// Returns how many tokens have this column in tiles [first, end), and gives each of those tiles its base.
AFDLINK_DEVICE uint32_t add_up(const BatchPlan& batch, uint32_t column, uint32_t first, uint32_t end) {
  constexpr uint32_t kAtOnce = 8;
  uint32_t total = 0;
  for (; first < end; first += kAtOnce) {
    std::array<uint32_t, kAtOnce> masks;
    AFDLINK_UNROLL
    for (uint32_t i = 0; i < kAtOnce; ++i)
      masks[i] = first + i < end ? batch.masks[first_column(batch, first + i) + column] : 0;
    AFDLINK_UNROLL
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      if (first + i < end) batch.bases[first_column(batch, first + i) + column] = total;
      total += count_bits(masks[i]);
    }
  }
  return total;
}

// For every thread of a block. Returns `total` plus the values of the threads before it, and adds them all to `total`.
AFDLINK_DEVICE uint32_t place_in_block(uint32_t value, uint32_t& total) {
  AFDLINK_SHARED std::array<uint32_t, kWarps> warp_sums;
  uint32_t place = running_sum(value);
  if (lane() == kWarp - 1) warp_sums[warp_in_block()] = place;
  sync_block();
  for (uint32_t warp = 0; warp < kWarps; ++warp) {
    if (warp == warp_in_block()) place += total - value;
    total += warp_sums[warp];
  }
  sync_block();
  return place;
}

AFDLINK_DEVICE void run(const Plan& launch) {
  const BatchPlan& batch = launch.batch;
  const afdlink_plan& plan = batch.plan;
  const Arrangement& arrangement = batch.arrangement;
  BatchMemory& state = *batch.state;
  mark_tile(launch.rank, batch, block_index());
  if (!is_last_block(&state.finished_blocks, blocks_for(launch))) return;

  const int sender = thread_index();
  uint32_t reply_rows = 0;
  if (sender < plan.senders) {
    const uint32_t first = sender * batch.tiles_per_sender();
    const uint32_t end = first + batch.tiles_per_sender();
    if (state.malformed[sender] != 0) {  // It was torn, so its sender has given it up.
      state.pickups[sender] = {};
      plan.blocks[sender] = {};
      launch.index.live()[sender] = 0;
      for (uint64_t i = first_column(batch, first); i < first_column(batch, end); ++i) batch.masks[i] = 0;
    }
    plan.blocks[sender].reply_rows = reply_rows = add_up(batch, plan.experts, first, end);
  }
  uint32_t served = 0;
  state.first_rows[sender] = place_in_block(reply_rows, served);

  uint32_t rows = 0;
  for (int32_t first = 0; first < plan.experts; first += kThreads) {
    const int32_t expert = first + thread_index();
    const uint32_t count = expert < plan.experts ? add_up(batch, expert, 0, blocks_for(launch)) : 0;
    const uint64_t room = arrangement.layout == Layout::kMasked   ? batch.token_room()
                          : arrangement.layout == Layout::kTokens ? 0
                                                                  : count;
    const uint32_t offset = place_in_block(expert < plan.experts ? arrangement.padded(room) : 0, rows);
    if (expert >= plan.experts) continue;
    launch.index.offsets()[expert] = plan.offsets[expert] = offset;
    launch.index.counts()[expert] = plan.counts[expert] = count;
    if (count != 0) add_to_total(launch.expert_tokens + expert, launch.shared_expert_tokens + expert, count);
  }
  if (sender == 0) {
    state.served = served;
    state.rows = arrangement.layout == Layout::kTokens ? arrangement.padded(served) : rows;
  }
}

// ---- permute. A warp completes a token's maps, reads its row once, and writes it to each of its experts. The last
// rows that are dealt are padding.

constexpr uint32_t padded_runs(const BatchPlan& batch) {
  return batch.arrangement.layout == Layout::kTokens ? 1 : batch.plan.experts;
}
constexpr bool moves_rows(const Permute& launch) {
  return launch.targets.tokens != nullptr || launch.targets.scales != nullptr;
}

constexpr RowDeal deal_rows(const Permute& launch) {
  const uint64_t padding = uint64_t{padded_runs(launch.batch)} * (launch.batch.arrangement.align - 1);
  return {launch.batch.token_room() + padding, moves_rows(launch) ? WireRow::segments(launch.rank.layout) : 1};
}
constexpr uint32_t blocks_for(const Permute& launch) { return deal_rows(launch).blocks(); }

AFDLINK_DEVICE void store_part(const RowTargets& targets, const Segment& segment, const WireRow& part, uint32_t row) {
  std::byte* const target = part.is_scales ? targets.scales : targets.tokens;
  if (target == nullptr) return;
  if (!part.is_scales || targets.scale_stride == 0)
    return segment.store(target + row * part.bytes, part.bytes, part.index);
  uint32_t* const first = reinterpret_cast<uint32_t*>(target) + targets.first_scale_word(row, part.bytes / 4);
  AFDLINK_UNROLL
  for (uint32_t i = 0; i < 4 * Segment::kChunks; ++i) {
    const uint64_t word = Segment::offset(part.index, i / 4) / 4 + i % 4;
    if (word < part.bytes / 4) first[word * targets.scale_stride] = segment.chunks[i / 4].words[i % 4];
  }
}

// What the tokens layout says of a row's k-th expert.
AFDLINK_DEVICE void store_pick(const Permute& launch, uint64_t row, int32_t k, int32_t expert, float weight) {
  const uint64_t index = row * launch.batch.plan.topk + k;
  if (launch.targets.topk_ids != nullptr) launch.targets.topk_ids[index] = expert;
  if (launch.targets.topk_weights != nullptr) launch.targets.topk_weights[index] = weight;
}

AFDLINK_DEVICE void store_origin(const Permute& launch, uint32_t row, const afdlink_source& source, int32_t expert) {
  if (launch.batch.plan.sources != nullptr) launch.batch.plan.sources[row] = source;
  if (launch.targets.m_indices != nullptr) launch.targets.m_indices[row] = expert;
}

AFDLINK_DEVICE void spread_token(const Permute& launch, const RowDeal& deal, int32_t sender, int32_t token) {
  const BatchPlan& batch = launch.batch;
  const afdlink_plan& plan = batch.plan;
  if (token >= plan.blocks[sender].tokens) return;
  const uint64_t columns = first_column(batch, sender * batch.tiles_per_sender() + token / kTileTokens);
  const uint32_t own_bit = 1U << token % kTileTokens;
  const auto before = [&](int32_t column) {
    return static_cast<int32_t>(batch.bases[columns + column] +
                                count_bits(batch.masks[columns + column] & (own_bit - 1)));
  };
  const int32_t reply_row = (batch.masks[columns + plan.experts] & own_bit) != 0 ? before(plan.experts) : -1;
  const bool by_token = batch.arrangement.layout == Layout::kTokens;
  const auto token_row = static_cast<int32_t>(by_token ? batch.state->first_rows[sender] + reply_row : 0);
  const bool keeps_maps = deal.first_segment(block_index()) == 0;
  if (keeps_maps && lane() == 0) plan.reply_rows[afdlink_plan_token(&plan, sender, token)] = reply_row;

  std::array<int32_t, Terms::kRounds> offsets;
  AFDLINK_UNROLL
  for (uint32_t round = 0; round < Terms::kRounds; ++round) {
    const int32_t k = round * kWarp + lane();
    const int64_t pick = afdlink_plan_pick(&plan, sender, token, k);
    const int32_t expert = k < plan.topk ? plan.local_ids[pick] : -1;
    offsets[round] = expert < 0 ? -1
                     : by_token ? token_row
                                : static_cast<int32_t>(plan.offsets[expert]) + before(expert);
    if (keeps_maps && k < plan.topk) plan.token_offsets[pick] = offsets[round];
    if (by_token) offsets[round] = k == 0 && reply_row >= 0 ? token_row : -1;
    if (keeps_maps && offsets[round] >= 0) store_origin(launch, offsets[round], {sender, token}, expert);
    if (keeps_maps && by_token && reply_row >= 0 && k < plan.topk)
      store_pick(launch, token_row, k, expert, plan.weights[pick]);
  }
  if (reply_row < 0 || !moves_rows(launch)) return;

  const RoutedLayout& layout = launch.rank.layout;
  const auto* row = reinterpret_cast<const std::byte*>(afdlink_plan_row(&plan, sender, token));
  for (uint32_t index = deal.first_segment(block_index()); index < WireRow::segments(layout); index += deal.sharers()) {
    const WireRow part(layout, index);
    const Segment segment = Segment::load(row + part.offset, part.bytes, part.index);
    AFDLINK_UNROLL
    for (const int32_t offset : offsets) {
      for (uint64_t left = ballot(offset >= 0); left != 0; left &= left - 1) {
        store_part(launch.targets, segment, part, shuffle(offset, lowest_bit(left)));
      }
    }
  }
}

// Padding rows are zeros with scales of one.
AFDLINK_DEVICE void pad(const Permute& launch, const RowDeal& deal, uint32_t padding_row) {
  const BatchPlan& batch = launch.batch;
  const bool by_token = batch.arrangement.layout == Layout::kTokens;
  const uint32_t expert = padding_row / (batch.arrangement.align - 1);
  const uint32_t count = by_token ? batch.state->served : batch.plan.counts[expert];
  const uint32_t place = count + padding_row % (batch.arrangement.align - 1);
  if (place >= batch.arrangement.padded(count)) return;
  const uint32_t row = by_token ? place : batch.plan.offsets[expert] + place;
  if (deal.first_segment(block_index()) == 0 && lane() == 0) store_origin(launch, row, {-1, -1}, -1);
  const RoutedLayout& layout = launch.rank.layout;
  for (uint32_t index = deal.first_segment(block_index()); index < WireRow::segments(layout); index += deal.sharers()) {
    const WireRow part(layout, index);
    store_part(launch.targets, Segment::filled(part.is_scales ? layout.format().unit_scales : 0), part, row);
  }
}

// The caller's kernels see every row that the batch has room for, so those that are not in use must name no expert.
AFDLINK_DEVICE void clear_unused(const Permute& launch) {
  const afdlink_plan& plan = launch.batch.plan;
  const uint64_t threads = uint64_t{blocks_for(launch)} * kThreads;
  const uint64_t own = uint64_t{block_index()} * kThreads + thread_index();
  const uint64_t rows = plan.rows;
  if (launch.batch.arrangement.layout == Layout::kMasked) return;
  for (uint64_t row = launch.batch.state->rows + own; row < rows; row += threads)
    store_origin(launch, row, {-1, -1}, -1);
  if (launch.batch.arrangement.layout != Layout::kTokens) return;
  for (uint64_t pick = uint64_t{launch.batch.state->served} * plan.topk + own; pick < rows * plan.topk;
       pick += threads) {
    store_pick(launch, pick / plan.topk, pick % plan.topk, -1, 0);
  }
}

AFDLINK_DEVICE void run(const Permute& launch) {
  const RowDeal deal = deal_rows(launch);
  const uint32_t row = deal.row(block_index());
  const uint32_t tokens = launch.batch.plan.max_tokens;
  if (row < launch.batch.token_room()) {
    spread_token(launch, deal, row / tokens, row % tokens);
  } else if (deal.has_row(block_index())) {
    pad(launch, deal, row - launch.batch.token_room());
  }
  clear_unused(launch);
  if (launch.lends_plan) return;
  if (is_last_block(&launch.batch.state->finished_blocks, blocks_for(launch)) && thread_index() == 0) {
    finish_reading(launch.rank, launch.batch.workspace);
  }
}

// ---- reduce

constexpr RowDeal deal_rows(const Reduce& launch) {
  return {launch.batch.token_room(), Segment::count(launch.rank.layout.plain_row_bytes())};
}
constexpr uint32_t blocks_for(const Reduce& launch) { return launch.y == nullptr ? 1 : deal_rows(launch).blocks(); }

template <Float Type>
AFDLINK_DEVICE void reduce_token(const Reduce& launch, const RowDeal& deal, int32_t sender, int32_t token) {
  const afdlink_plan& plan = launch.batch.plan;
  auto* out = reinterpret_cast<std::byte*>(afdlink_plan_reply(&plan, sender, token));
  if (out == nullptr || !is_owed_reply(launch.rank, launch.batch, sender)) return;
  const uint64_t bytes = plan.format.reply_row_bytes;
  Terms terms;
  AFDLINK_UNROLL
  for (uint32_t round = 0; round < Terms::kRounds; ++round) {
    const int32_t k = round * kWarp + lane();
    const int64_t pick = afdlink_plan_pick(&plan, sender, token, k);
    const int32_t offset = k < plan.topk ? plan.token_offsets[pick] : -1;
    terms.rows[round] = offset < 0 ? nullptr : launch.y + offset * bytes;
    terms.weights[round] = k < plan.topk ? plan.weights[pick] : 0;
  }
  for (uint32_t segment = deal.first_segment(block_index()); segment < Segment::count(bytes);
       segment += deal.sharers()) {
    const bool reduced = launch.batch.arrangement.layout == Layout::kTokens;
    (reduced ? first_term(terms, bytes, segment) : sum_rows<Type>(0.0F, terms, bytes, segment))
        .store(out, bytes, segment);
  }
}

template <Float Type>
AFDLINK_DEVICE void run(const Reduce& launch) {
  const afdlink_plan& plan = launch.batch.plan;
  const RowDeal deal = deal_rows(launch);
  const uint32_t row = deal.row(block_index());
  if (launch.y != nullptr && deal.has_row(block_index()))
    reduce_token<Type>(launch, deal, row / plan.max_tokens, row % plan.max_tokens);
  const int sender = thread_index();
  if (!is_last_block(&launch.batch.state->finished_blocks, blocks_for(launch)) || sender >= plan.senders) return;
  const RankMemory& rank = launch.rank;
  if (sender == 0) {
    finish_reading(rank, launch.batch.workspace);
    launch.batch.state->computed_ns = clock_ns();
  }
  const Pickup& pickup = launch.batch.state->pickups[sender];
  if (sums(rank, pickup, sender)) return;
  const uint32_t rows = plan.blocks[sender].reply_rows;
  const bool offered =
      pickup.mirrored && rows != 0 && is_left_to_summer(rank.share.members, rank.rank, sender, pickup.readers);
  post_reply(
      rank, launch.batch, sender,
      {.count = rows, .payload_bytes = rank.layout.reply_bytes(rows), .offered = offered, .kind = Kind::kRouted});
}

}  // namespace afdlink::gpu
