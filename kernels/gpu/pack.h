// pack and combine: the attention side of a routed exchange.
#pragma once

#include "afdlink/kernels/gpu/request.h"
#include "afdlink/kernels/gpu/rows.h"

namespace afdlink::gpu {

// ---- pack. Its first blocks route, a thread for each (token, k), while the others write the rows.

constexpr uint32_t tokens_per_routing_block(const Pack& launch) { return kThreads / launch.rank.layout.topk; }
constexpr uint32_t routing_blocks(const Pack& launch) {
  return launch.routing.tokens == 0 ? 1 : pieces(launch.routing.tokens, tokens_per_routing_block(launch));
}

constexpr bool quantises(const Pack& launch) { return launch.rank.layout.quantised() && launch.scales == nullptr; }
constexpr uint32_t segments_per_row(const Pack& launch) {
  const RoutedLayout& layout = launch.rank.layout;
  return quantises(launch) ? Segment::count(layout.plain_row_bytes()) : WireRow::segments(layout);
}
// With one scale per row, a warp reads the whole row twice, the second time from its cache.
constexpr bool scales_whole_rows(const Pack& launch) {
  return quantises(launch) && launch.rank.layout.format().scale_group == 0;
}
constexpr RowDeal deal_rows(const Pack& launch) {
  return {launch.routing.tokens, scales_whole_rows(launch) ? 1 : segments_per_row(launch)};
}
constexpr uint32_t blocks_for(const Pack& launch) { return routing_blocks(launch) + deal_rows(launch).blocks(); }

template <Float Type>
AFDLINK_DEVICE float weight_at(const kernels::Routing& routing, uint64_t index) {
  if (routing.weight_type == Float::kFloat32) return static_cast<const float*>(routing.weights)[index];
  return widen<Type>(static_cast<const uint16_t*>(routing.weights)[index]);
}

template <Float Type>
AFDLINK_DEVICE void route_tokens(const Pack& launch) {
  AFDLINK_SHARED std::array<uint64_t, kMaxFfnRanks / 8> standings;
  AFDLINK_SHARED std::array<int64_t, kThreads> ids;
  AFDLINK_SHARED std::array<float, kThreads> weights;
  AFDLINK_SHARED std::array<uint64_t, kThreads> readers;
  RequestState& state = *launch.stage.state;
  const uint32_t topk = launch.rank.layout.topk;
  const uint32_t own = thread_index();
  const uint32_t first = own / topk * topk;  // The thread that has this token's first expert.
  const uint64_t token = uint64_t{block_index()} * tokens_per_routing_block(launch) + own / topk;
  const uint64_t index = token * topk + own % topk;
  const bool active = first + topk <= kThreads && token < launch.routing.tokens;
  const int64_t id = ids[own] = active ? launch.routing.id(index) : -1;
  weights[own] = active ? weight_at<Type>(launch.routing, index) : 0;
  if (own <= standings.size()) {
    store_shared(launch.stage.choosing, 1);  // Before the view is read, so that a drain cannot slip in between.
    fence_system();
    if (own < standings.size()) standings[own] = load_shared(&launch.rank.board->standings[own]);
    if (own == standings.size() && block_index() == 0)
      state.next_undrained = load_shared(&launch.rank.board->undrained);
  }
  sync_block();

  Route route;
  if (id != -1) {
    route =
        launch.replicas.choose(id, reinterpret_cast<const Standing*>(standings.data()), token + launch.routing.sender);
    if (route.ffn_rank == Route::kNobody) atomic_max(&state.first_unroutable, ~static_cast<uint32_t>(index));
    route.weight = weights[own];
    // A repeated id keeps its first place, with the weights added.
    for (uint32_t other = first; other < own; ++other) {
      if (ids[other] == id) route = {};
    }
    for (uint32_t other = own + 1; other < first + topk && route.ffn_rank != Route::kNobody; ++other) {
      if (ids[other] == id) route.weight += weights[other];
    }
  }
  readers[own] = route.mask();
  if (active)
    reinterpret_cast<uint64_t*>(own_payload(launch.rank, launch.stage.index))[index] = std::bit_cast<uint64_t>(route);
  sync_block();

  if (!active || own != first) return;
  uint64_t all = 0;
  for (uint32_t other = first; other < first + topk; ++other) all |= readers[other];
  launch.stage.row_readers[token] = all;
  store_shared(&launch.stage.shared_row_readers[token], all);
  atomic_or(&state.next_needed, all);
}

template <Float Type>
AFDLINK_DEVICE void pack_rows(const Pack& launch, uint32_t block) {
  const RoutedLayout& layout = launch.rank.layout;
  const RowDeal deal = deal_rows(launch);
  if (!deal.has_row(block)) return;
  const uint64_t token = deal.row(block);
  std::byte* row = own_payload(launch.rank, launch.stage.index) + layout.rows_offset(launch.routing.tokens) +
                   token * layout.row_stride();
  const uint64_t bytes = layout.plain_row_bytes();
  const uint32_t largest = scales_whole_rows(launch) ? largest_in_row<Type>(launch.x + token * bytes, bytes) : 0;
  for (uint32_t segment = deal.first_segment(block); segment < segments_per_row(launch); segment += deal.sharers()) {
    if (quantises(launch)) {
      quantise<Type>(layout, Segment::load(launch.x + token * bytes, bytes, segment), segment, largest, row);
    } else {
      const WireRow part(layout, segment);
      const std::byte* source = (part.is_scales ? launch.scales : launch.x) + token * part.bytes;
      Segment::load(source, part.bytes, part.index).store(row + part.offset, part.bytes, part.index);
    }
  }
}

template <Float Type>
AFDLINK_DEVICE void run(const Pack& launch) {
  const RankMemory& rank = launch.rank;
  RequestState& state = *launch.stage.state;
  note_start(launch.stage);
  if (block_index() < routing_blocks(launch)) {
    route_tokens<Type>(launch);
  } else {
    pack_rows<Type>(launch, block_index() - routing_blocks(launch));
  }
  if (!is_last_block(&state.finished_blocks, blocks_for(launch)) || thread_index() != 0) return;

  if (state.first_unroutable == 0) {
    const HeaderFields header{.ranks = state.next_undrained | state.next_needed,
                              .layer = launch.layer,
                              .count = static_cast<uint32_t>(launch.routing.tokens),
                              .payload_bytes = rank.layout.request_bytes(launch.routing.tokens),
                              .kind = Kind::kRouted};
    post_request(rank, launch.stage, header, state.next_needed, launch.serial);
  } else {
    give_up(rank, launch.stage);  // Its payload is overwritten.
    record_fault(rank, Fault::Code::kUnroutable, launch.stage.index, [&](Fault& fault) {
      fault.header.count = ~state.first_unroutable / rank.layout.topk;
      fault.value = launch.routing.id(~state.first_unroutable);
    });
  }
  state.next_needed = 0;
  state.first_unroutable = 0;
  store_shared(launch.stage.choosing, 0);
}

// ---- combine

constexpr RowDeal deal_rows(const Combine& launch) {
  return {launch.tokens, Segment::count(launch.rank.layout.plain_row_bytes())};
}
constexpr uint32_t blocks_for(const Combine& launch) { return launch.tokens == 0 ? 1 : deal_rows(launch).blocks(); }

// One token's rows in the replies. Lane l of round r speaks for FFN rank r * kWarp + l.
class TokenReplies {
 public:
  AFDLINK_DEVICE TokenReplies(const Combine& launch, uint64_t token)
      : launch_(launch), token_(token), sources_(launch.stage.row_readers[token]) {
    for (uint64_t rest = launch.stage.state->summers; rest != 0; rest &= rest - 1) {
      const uint64_t members = launch.rank.reduce_groups[lowest_bit(rest)];
      if ((sources_ & members) != 0) sources_ = (sources_ & ~members) | (rest & -rest);
    }
    AFDLINK_UNROLL
    for (uint32_t round = 0; round < Terms::kRounds; ++round) {
      const uint64_t own = led_by(round * kWarp + lane());
      leaders_ |= ballot(own != 0) << round * kWarp;
      by_leader_.rows[round] = own != 0 ? row_of(lowest_bit(own)) : nullptr;
      by_leader_.weights[round] = 1;
    }
  }

  // Unless some group's replies have come one by one, `terms` has all of the rows, in their order.
  AFDLINK_DEVICE bool is_flat() const { return count() == count_bits64(leaders_); }
  AFDLINK_DEVICE uint32_t count() const { return count_bits64(sources_); }
  AFDLINK_DEVICE const Terms& terms() const { return by_leader_; }

  // Half a segment at a time, since a sum within a sum would not fit the registers.
  template <Float Type, uint32_t First = 0>
  AFDLINK_DEVICE Segment sum_by_group(uint64_t bytes, uint32_t segment, const Segment& so_far = {}) const {
    constexpr uint32_t kHalf = Segment::kChunks / 2;
    SegmentSum<Type, First, kHalf> total(-0.0F);
    AFDLINK_NO_UNROLL
    for (uint64_t leaders = leaders_; leaders != 0; leaders &= leaders - 1) {
      SegmentSum<Type, First, kHalf> group(-0.0F);
      AFDLINK_NO_UNROLL
      for (uint64_t rest = led_by(lowest_bit(leaders)); rest != 0; rest &= rest - 1) {
        group.add(Segment::load(row_of(lowest_bit(rest)), bytes, segment), 1);
      }
      total.add(group.rounded(), 1);
    }
    if constexpr (First == 0) return sum_by_group<Type, kHalf>(bytes, segment, total.rounded());
    return total.rounded(so_far);
  }

 private:
  // A reduce group takes the place of its lowest member.
  AFDLINK_DEVICE uint64_t led_by(uint32_t ffn) const {
    const uint64_t own = uint64_t{1} << ffn;
    const uint64_t members = launch_.rank.reduce_groups == nullptr ? own : launch_.rank.reduce_groups[ffn];
    return (members & -members) == own ? sources_ & members : 0;
  }

  AFDLINK_DEVICE const std::byte* row_of(uint32_t ffn) const {
    const Stage& stage = launch_.stage;
    const uint32_t column = (stage.state->summers >> ffn & 1) != 0 ? launch_.rank.peers + ffn : ffn;
    return stage.state->sources[ffn] +
           stage.reply_rows[token_ * stage.columns + column] * launch_.rank.layout.plain_row_bytes();
  }

  const Combine& launch_;
  const uint64_t token_;
  uint64_t sources_;  // The blocks that have a row for it.
  uint64_t leaders_ = 0;
  Terms by_leader_;
};

template <Float Type>
AFDLINK_DEVICE void combine_rows(const Combine& launch) {
  const RowDeal deal = deal_rows(launch);
  if (!deal.has_row(block_index())) return;
  const uint64_t token = deal.row(block_index());
  const uint64_t bytes = launch.rank.layout.plain_row_bytes();
  const auto fill = [&](const auto& contents) {
    for (uint32_t segment = deal.first_segment(block_index()); segment < Segment::count(bytes);
         segment += deal.sharers()) {
      contents(segment).store(launch.out + token * bytes, bytes, segment);
    }
  };
  if (!launch.stage.state->answered) return fill([](uint32_t) { return Segment::filled(kNanBytes); });
  const TokenReplies replies(launch, token);
  if (!replies.is_flat()) return fill([&](uint32_t segment) { return replies.sum_by_group<Type>(bytes, segment); });
  fill([&](uint32_t segment) { return add_replies<Type>(replies.terms(), replies.count(), bytes, segment); });
}

// For every thread of one block.
AFDLINK_DEVICE void fill_with_nans(std::byte* target, uint64_t bytes) {
  for (uint32_t segment = warp_in_block(); segment < Segment::count(bytes); segment += kWarps) {
    Segment::filled(kNanBytes).store(target, bytes, segment);
  }
}

template <Float Type>
AFDLINK_DEVICE void run(const Combine& launch) {
  combine_rows<Type>(launch);
  if (is_last_block(&launch.stage.state->finished_blocks, blocks_for(launch)) &&
      finish_request(launch.rank, launch.stage)) {
    fill_with_nans(launch.out, launch.rank.layout.reply_bytes(launch.tokens));
  }
}

}  // namespace afdlink::gpu
