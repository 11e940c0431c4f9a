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
  return uint64_t{tile} * (batch.experts + 1);
}

AFDLINK_DEVICE Route* routes_of(const RankMemory& rank, const BatchPlan& batch, uint32_t sender, uint32_t token) {
  return batch.routes + (uint64_t{sender} * batch.tokens + token) * rank.layout.topk;
}

AFDLINK_DEVICE void mark_tile(const RankMemory& rank, const BatchPlan& batch, uint32_t tile) {
  const uint32_t topk = rank.layout.topk;
  const uint32_t sender = tile / batch.tiles_per_sender();
  const uint32_t first_token = tile % batch.tiles_per_sender() * kTileTokens;
  const Pickup& pickup = batch.state->pickups[sender];
  uint32_t* masks = batch.masks + first_column(batch, tile);
  for (uint32_t column = thread_index(); column <= batch.experts; column += kThreads) masks[column] = 0;
  sync_block();

  for (uint32_t i = thread_index(); i < kTileTokens * topk && first_token + i / topk < pickup.tokens; i += kThreads) {
    // Loaded exactly once: the sender may be rewriting it.
    const auto* sent = reinterpret_cast<const uint64_t*>(pickup.payload) + uint64_t{first_token} * topk;
    auto route = std::bit_cast<Route>(load_shared(sent + i));
    const uint32_t token_bit = 1U << i / topk;
    if (route.ffn_rank != rank.rank) {
      route = {};
    } else if (route.local_expert >= batch.experts ||
               (atomic_or(&masks[route.local_expert], token_bit) & token_bit) != 0) {
      atomic_or(&batch.state->malformed[sender], 1U);
    } else {
      atomic_or(&masks[batch.experts], token_bit);
    }
    routes_of(rank, batch, sender, first_token)[i] = route;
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

AFDLINK_DEVICE void run(const Plan& launch) {
  const BatchPlan& batch = launch.batch;
  BatchMemory& state = *batch.state;
  mark_tile(launch.rank, batch, block_index());
  if (!is_last_block(&state.finished_blocks, blocks_for(launch))) return;

  if (const int sender = thread_index(); sender < launch.rank.peers) {
    const uint32_t first = sender * batch.tiles_per_sender();
    const uint32_t end = first + batch.tiles_per_sender();
    if (state.malformed[sender] != 0) {  // It was torn, so its sender has given it up.
      state.pickups[sender] = {};
      launch.index.live()[sender] = 0;
      for (uint64_t i = first_column(batch, first); i < first_column(batch, end); ++i) batch.masks[i] = 0;
    }
    state.reply_rows[sender] = add_up(batch, batch.experts, first, end);
  }
  sync_block();

  AFDLINK_SHARED std::array<uint32_t, kWarps> warp_rows;
  uint32_t rows = 0;
  for (uint32_t first = 0; first < batch.experts; first += kThreads) {
    const uint32_t expert = first + thread_index();
    const uint32_t count = expert < batch.experts ? add_up(batch, expert, 0, blocks_for(launch)) : 0;
    const uint32_t padded = (count + launch.align - 1) / launch.align * launch.align;
    const uint32_t within_warp = running_sum(padded);
    if (lane() == kWarp - 1) warp_rows[warp_in_block()] = within_warp;
    sync_block();
    uint32_t offset = within_warp - padded;
    for (uint32_t warp = 0; warp < kWarps; ++warp) {
      if (warp == warp_in_block()) offset += rows;
      rows += warp_rows[warp];
    }
    if (expert < batch.experts) {
      launch.index.offsets()[expert] = batch.extents[2 * expert] = offset;
      launch.index.counts()[expert] = batch.extents[2 * expert + 1] = count;
    }
    sync_block();
  }
}

// ---- One token of a batch, as its warp sees it

class BatchToken {
 public:
  // `row` counts through every sender's room for tokens.
  AFDLINK_DEVICE BatchToken(const RankMemory& rank, const BatchPlan& batch, uint32_t row)
      : sender(row / batch.tokens),
        token(row % batch.tokens),
        rank_(rank),
        batch_(batch),
        columns_(first_column(batch, sender * batch.tiles_per_sender() + token / kTileTokens)) {}

  AFDLINK_DEVICE bool is_served_here() const {
    return (batch_.masks[columns_ + batch_.experts] >> token % kTileTokens & 1) != 0;
  }
  AFDLINK_DEVICE uint32_t reply_row() const { return before(batch_.experts); }

  // The token offset of its k-th expert, and that one's weight. The offset is negative if another rank serves it.
  AFDLINK_DEVICE int32_t offset(uint32_t k, float& weight) const {
    const Route route = k < rank_.layout.topk ? routes_of(rank_, batch_, sender, token)[k] : Route{};
    weight = route.weight;
    if (route.ffn_rank == Route::kNobody) return -1;
    return static_cast<int32_t>(batch_.extents[2 * route.local_expert] + before(route.local_expert));
  }

  const uint32_t sender;
  const uint32_t token;

 private:
  AFDLINK_DEVICE uint32_t before(uint32_t column) const {
    return batch_.bases[columns_ + column] +
           count_bits(batch_.masks[columns_ + column] & ((1U << token % kTileTokens) - 1));
  }

  const RankMemory& rank_;
  const BatchPlan& batch_;
  const uint64_t columns_;
};

constexpr uint64_t token_room(const RankMemory& rank, const BatchPlan& batch) {
  return uint64_t{batch.tokens} * rank.peers;
}

// ---- permute. It reads each row once, and writes it to each of its experts. The last rows dealt are padding.

constexpr RowDeal deal_rows(const Permute& launch) {
  const uint64_t padding = uint64_t{launch.batch.experts} * (launch.align - 1);
  return {token_room(launch.rank, launch.batch) + padding, WireRow::segments(launch.rank.layout)};
}
constexpr uint32_t blocks_for(const Permute& launch) { return deal_rows(launch).blocks(); }

AFDLINK_DEVICE void store_part(const Permute& launch, const Segment& segment, const WireRow& part, uint64_t row) {
  segment.store((part.is_scales ? launch.scales : launch.tokens) + row * part.bytes, part.bytes, part.index);
}

AFDLINK_DEVICE void spread_token(const Permute& launch, const RowDeal& deal, const BatchToken& token) {
  if (!token.is_served_here()) return;
  const RoutedLayout& layout = launch.rank.layout;
  const Pickup& pickup = launch.batch.state->pickups[token.sender];
  const std::byte* row = pickup.payload + layout.rows_offset(pickup.tokens) + token.token * layout.row_stride();
  std::array<int32_t, Terms::kRounds> offsets;
  float unused = 0;
  AFDLINK_UNROLL
  for (uint32_t round = 0; round < Terms::kRounds; ++round)
    offsets[round] = token.offset(round * kWarp + lane(), unused);

  for (uint32_t index = deal.first_segment(block_index()); index < WireRow::segments(layout); index += deal.sharers()) {
    const WireRow part(layout, index);
    const Segment segment = Segment::load(row + part.offset, part.bytes, part.index);
    AFDLINK_UNROLL
    for (const int32_t offset : offsets) {
      for (uint64_t left = ballot(offset >= 0); left != 0; left &= left - 1) {
        store_part(launch, segment, part, shuffle(offset, lowest_bit(left)));
      }
    }
  }
}

// Padding rows are zeros with scales of one.
AFDLINK_DEVICE void pad(const Permute& launch, const RowDeal& deal, uint32_t padding_row) {
  const uint32_t* extent = launch.batch.extents + 2 * (padding_row / (launch.align - 1));
  const uint32_t place = extent[1] + padding_row % (launch.align - 1);
  if (place >= pieces(extent[1], launch.align) * launch.align) return;
  for (uint32_t index = deal.first_segment(block_index()); index < WireRow::segments(launch.rank.layout);
       index += deal.sharers()) {
    const WireRow part(launch.rank.layout, index);
    store_part(launch, Segment::filled(part.is_scales ? kernels::bits_of(1.0F) : 0), part, extent[0] + place);
  }
}

AFDLINK_DEVICE void run(const Permute& launch) {
  const RowDeal deal = deal_rows(launch);
  const uint32_t row = deal.row(block_index());
  const uint64_t room = token_room(launch.rank, launch.batch);
  if (row < room) {
    spread_token(launch, deal, BatchToken(launch.rank, launch.batch, row));
  } else if (deal.has_row(block_index())) {
    pad(launch, deal, row - room);
  }
  if (is_last_block(&launch.batch.state->finished_blocks, blocks_for(launch)) && thread_index() == 0) {
    finish_reading(launch.rank, launch.batch.workspace);
  }
}

// ---- reduce

constexpr RowDeal deal_rows(const Reduce& launch) {
  return {token_room(launch.rank, launch.batch), Segment::count(launch.rank.layout.plain_row_bytes())};
}
constexpr uint32_t blocks_for(const Reduce& launch) { return deal_rows(launch).blocks(); }

template <Float Type>
AFDLINK_DEVICE void reduce_token(const Reduce& launch, const RowDeal& deal, const BatchToken& token) {
  const RankMemory& rank = launch.rank;
  if (!token.is_served_here() || !is_owed_reply(rank, launch.batch, token.sender)) return;
  const uint64_t bytes = rank.layout.plain_row_bytes();
  Terms terms;
  AFDLINK_UNROLL
  for (uint32_t round = 0; round < Terms::kRounds; ++round) {
    const int32_t offset = token.offset(round * kWarp + lane(), terms.weights[round]);
    terms.rows[round] = offset < 0 ? nullptr : launch.y + offset * bytes;
  }
  const uint64_t block = reply_block(rank, token.sender, launch.batch.state->pickups[token.sender].stage);
  std::byte* out = own_payload(rank, block) + token.reply_row() * bytes;
  for (uint32_t segment = deal.first_segment(block_index()); segment < Segment::count(bytes);
       segment += deal.sharers()) {
    sum_rows<Type>(0.0F, terms, bytes, segment, out);
  }
}

template <Float Type>
AFDLINK_DEVICE void run(const Reduce& launch) {
  BatchMemory& state = *launch.batch.state;
  const RowDeal deal = deal_rows(launch);
  if (deal.has_row(block_index()))
    reduce_token<Type>(launch, deal, BatchToken(launch.rank, launch.batch, deal.row(block_index())));
  const int sender = thread_index();
  if (!is_last_block(&state.finished_blocks, blocks_for(launch)) || sender >= launch.rank.peers) return;
  const uint32_t rows = state.reply_rows[sender];
  post_reply(launch.rank, launch.batch, sender,
             {.count = rows, .payload_bytes = launch.rank.layout.reply_bytes(rows), .kind = Kind::kRouted});
}

}  // namespace afdlink::gpu
