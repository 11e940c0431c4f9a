#include "afdlink/kernels/cpu/plan.h"

#include <algorithm>
#include <bit>

namespace afdlink::kernels {
namespace {

// Calls `visit(sender, token, index of its first pick)`, in the order of the rows within an expert.
void for_each_token(const afdlink_plan& plan, const auto& visit) {
  for (int32_t sender = 0; sender < plan.senders; ++sender) {
    for (int32_t token = 0; token < plan.blocks[sender].tokens; ++token) {
      visit(sender, token, afdlink_plan_pick(&plan, sender, token, 0));
    }
  }
}

}  // namespace

void allocate_rows(afdlink_plan& plan, const Arrangement& arrangement) {
  const bool by_token = arrangement.layout == Layout::kTokens;
  const afdlink_plan own = plan;  // A copy, which the stores below cannot alias.
  std::fill_n(own.counts, own.experts, 0);
  for (int32_t sender = 0; sender < own.senders; ++sender) own.blocks[sender].reply_rows = 0;
  int32_t served = 0;
  for_each_token(own, [&](int32_t sender, int32_t token, int64_t first) {
    bool here = false;
    for (int64_t pick = first; pick < first + own.topk; ++pick) {
      const int32_t expert = own.local_ids[pick];
      const auto place = expert < 0 ? -1 : static_cast<int32_t>(own.counts[expert]++);
      own.token_offsets[pick] = by_token && expert >= 0 ? served : place;
      here = here || expert >= 0;
    }
    own.reply_rows[afdlink_plan_token(&own, sender, token)] = here ? own.blocks[sender].reply_rows++ : -1;
    if (here && by_token) own.sources[served++] = {sender, token};
  });

  const auto pad = [&](int64_t first, int64_t count) {
    const auto padded = static_cast<int64_t>(arrangement.padded(count));
    std::fill(own.sources + first + count, own.sources + first + padded, afdlink_source{-1, -1});
    return padded;
  };
  if (by_token) {
    std::fill_n(own.offsets, own.experts, 0);
    plan.rows = pad(0, served);
    return;
  }
  const auto slab = static_cast<int64_t>(arrangement.padded(static_cast<uint64_t>(own.senders) * own.max_tokens));
  int64_t rows = 0;
  for (int32_t expert = 0; expert < own.experts; ++expert) {
    own.offsets[expert] = rows;
    const int64_t padded = arrangement.align == 1 ? own.counts[expert] : pad(rows, own.counts[expert]);
    rows += arrangement.layout == Layout::kMasked ? slab : padded;
  }
  plan.rows = rows;
  for_each_token(own, [&](int32_t sender, int32_t token, int64_t first) {
    for (int64_t pick = first; pick < first + own.topk; ++pick) {
      if (own.local_ids[pick] < 0) continue;
      own.token_offsets[pick] += static_cast<int32_t>(own.offsets[own.local_ids[pick]]);
      own.sources[own.token_offsets[pick]] = {sender, token};
    }
  });
}

PlanStorage::PlanStorage(const RoutedLayout& layout, int senders, int max_tokens, int experts)
    : layout_(layout),
      blocks_(senders),
      local_ids_(layout.topk * senders * max_tokens),
      weights_(local_ids_.size()),
      token_offsets_(local_ids_.size()),
      reply_rows_(static_cast<size_t>(senders) * max_tokens),
      offsets_(experts),
      counts_(experts),
      last_reader_(experts) {
  plan = {.format = layout.row_format(),
          .senders = senders,
          .max_tokens = max_tokens,
          .topk = static_cast<int32_t>(layout.topk),
          .experts = experts,
          .blocks = blocks_.data(),
          .local_ids = local_ids_.data(),
          .weights = weights_.data(),
          .token_offsets = token_offsets_.data(),
          .reply_rows = reply_rows_.data(),
          .offsets = offsets_.data(),
          .counts = counts_.data()};
}

std::optional<uint64_t> PlanStorage::read(int sender, const std::byte* block, uint64_t tokens, int ffn_rank) {
  // Volatile, so that each route is loaded exactly once.
  const auto* routes = reinterpret_cast<const volatile uint64_t*>(block);
  int32_t* ids = local_ids_.data() + afdlink_plan_pick(&plan, sender, 0, 0);
  float* weights = weights_.data() + afdlink_plan_pick(&plan, sender, 0, 0);
  uint64_t picks = 0;
  for (uint64_t token = 0; token < tokens; ++token) {
    const uint64_t number = ++tokens_read_;
    for (uint64_t k = 0; k < layout_.topk; ++k) {
      const auto route = std::bit_cast<Route>(uint64_t{*routes++});
      const bool own = route.ffn_rank == ffn_rank;
      *ids++ = own ? route.local_expert : -1;
      *weights++ = own ? route.weight : 0;
      if (!own) continue;
      if (route.local_expert >= last_reader_.size() || last_reader_[route.local_expert] == number) return std::nullopt;
      last_reader_[route.local_expert] = number;
      ++picks;
    }
  }
  blocks_[sender] = {.rows = reinterpret_cast<const char*>(block + layout_.rows_offset(tokens)),
                     .tokens = static_cast<int32_t>(tokens)};
  return picks;
}

}  // namespace afdlink::kernels
