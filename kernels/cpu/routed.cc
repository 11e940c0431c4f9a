#include "afdlink/kernels/cpu/routed.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "afdlink/kernels/cpu/rows.h"
#include "afdlink/kernels/numbers.h"

namespace afdlink::kernels {
namespace {

// A batch this large would not stay in a last-level cache until its experts read it.
constexpr uint64_t kStreamingBytes = 16 << 20;

float weight_at(const Routing& routing, uint64_t index) {
  return with_float(routing.weight_type, [&]<Float Type>() { return load<Type>(routing.weights, index); });
}

// Calls `visit(first row, rows, padded rows, expert)` for each expert, or in the tokens layout once.
void for_each_run(const afdlink_plan& plan, const Arrangement& arrangement, const auto& visit) {
  if (arrangement.layout == Layout::kTokens) {
    int64_t rows = 0;
    for (int32_t sender = 0; sender < plan.senders; ++sender) rows += plan.blocks[sender].reply_rows;
    return visit(0, rows, plan.rows, -1);
  }
  for (int32_t expert = 0; expert < plan.experts; ++expert) {
    const int64_t rows = plan.counts[expert];
    if (rows != 0) visit(plan.offsets[expert], rows, static_cast<int64_t>(arrangement.padded(rows)), expert);
  }
}

// Each row is read once, and written to each of its experts while it is in the nearest cache.
void gather_rows(const afdlink_plan& plan, Layout layout, std::byte* tokens, std::byte* scales) {
  const afdlink_row_format format = plan.format;
  const int64_t rows = layout == Layout::kMasked ? std::reduce(plan.counts, plan.counts + plan.experts) : plan.rows;
  const bool streaming = rows * format.value_bytes >= kStreamingBytes;
  for (int32_t sender = 0; sender < plan.senders; ++sender) {
    for (int32_t token = 0; token < plan.blocks[sender].tokens; ++token) {
      const auto* row = reinterpret_cast<const std::byte*>(afdlink_plan_row(&plan, sender, token));
      for (const int32_t offset :
           std::span(plan.token_offsets + afdlink_plan_pick(&plan, sender, token, 0), plan.topk)) {
        if (offset < 0) continue;
        if (tokens != nullptr && streaming) stream_row(row, format.value_bytes, tokens + offset * format.value_bytes);
        if (tokens != nullptr && !streaming) std::memcpy(tokens + offset * format.value_bytes, row, format.value_bytes);
        if (scales != nullptr)
          std::memcpy(scales + offset * format.scale_bytes, row + format.scales_offset, format.scale_bytes);
        if (layout == Layout::kTokens) break;
      }
    }
  }
  if (streaming) finish_streaming();
}

// A few rows at a time, so that it writes whole cache lines.
void transpose_scales(const afdlink_plan& plan, const RowTargets& targets, uint32_t unit, int64_t first, int64_t end) {
  constexpr int64_t kRows = kCacheLine / sizeof(uint32_t);
  const uint64_t words = plan.format.scale_bytes / sizeof(uint32_t);
  const uint64_t stride = targets.scale_stride;
  for (; first < end; first += kRows) {
    const int64_t rows = std::min(kRows, end - first);
    std::array<const uint32_t*, kRows> sources;
    for (int64_t i = 0; i < rows; ++i) {
      const auto [sender, token] = plan.sources[first + i];
      sources[i] =
          sender < 0
              ? nullptr
              : reinterpret_cast<const uint32_t*>(afdlink_plan_row(&plan, sender, token) + plan.format.scales_offset);
    }
    uint32_t* column = reinterpret_cast<uint32_t*>(targets.scales) + targets.first_scale_word(first, words);
    if (rows == 1 && sources[0] != nullptr) {  // Most of a small masked batch's experts.
      for (uint64_t word = 0; word < words; ++word) column[word * stride] = sources[0][word];
      continue;
    }
    for (uint64_t word = 0; word < words; ++word, column += stride) {
      for (int64_t i = 0; i < rows; ++i) column[i] = sources[i] == nullptr ? unit : sources[i][word];
    }
  }
}

template <typename T>
void gather_picks(const afdlink_plan& plan, const T* picks, T padding, T* target) {
  for (int64_t row = 0; target != nullptr && row < plan.rows; ++row, target += plan.topk) {
    const auto [sender, token] = plan.sources[row];
    sender < 0 ? std::fill_n(target, plan.topk, padding)
               : std::copy_n(picks + afdlink_plan_pick(&plan, sender, token, 0), plan.topk, target);
  }
}

// A reduce group takes the place of its lowest member.
uint64_t leaders_of(uint64_t ranks, const ReduceGroups& groups) {
  uint64_t leaders = 0;
  for (; ranks != 0; ranks &= ranks - 1) leaders |= uint64_t{1} << std::countr_zero(groups[std::countr_zero(ranks)]);
  return leaders;
}

// The blocks that have a row for a token with these readers.
uint64_t sources_of(uint64_t readers, const Replies& replies) {
  for (uint64_t rest = replies.summers; rest != 0; rest &= rest - 1) {
    const uint64_t members = (*replies.groups)[std::countr_zero(rest)];
    if ((readers & members) != 0) readers = (readers & ~members) | (rest & -rest);
  }
  return readers;
}

void add_replies(const RoutedLayout& layout, std::span<const Term> terms, std::byte* out) {
  if (terms.empty()) {
    std::memset(out, 0, layout.plain_row_bytes());
  } else if (terms.size() == 1) {
    std::memcpy(out, terms[0].row, layout.plain_row_bytes());
  } else {
    sum_rows(layout.dtype, -0.0F, terms, layout.hidden, out);  // -0 + x is x, even for -0.
  }
}

}  // namespace

std::optional<Unroutable> route(const RoutedLayout& layout, const Routing& routing, const Replicas& replicas,
                                const Standing* standings, Route* routes, uint64_t* row_readers) {
  std::array<int64_t, kMaxTopk> ids;
  for (uint64_t token = 0; token < routing.tokens; ++token, routes += layout.topk) {
    uint64_t readers = 0;
    for (uint64_t k = 0; k < layout.topk; ++k) {
      const int64_t id = ids[k] = routing.id(token * layout.topk + k);
      routes[k] = {};
      if (id == -1) continue;
      const Route replica = replicas.choose(id, standings, token + routing.sender);
      if (replica.ffn_rank == Route::kNobody) return Unroutable{token, id};

      const float weight = weight_at(routing, token * layout.topk + k);
      if (const uint64_t first = std::find(ids.data(), &ids[k], id) - ids.data(); first != k) {
        routes[first].weight += weight;
        continue;
      }
      routes[k] = replica;
      routes[k].weight = weight;
      readers |= replica.mask();
    }
    row_readers[token] = readers;
  }
  return std::nullopt;
}

void pack(const RoutedLayout& layout, const Route* routes, std::span<const uint64_t> row_readers, const std::byte* x,
          const std::byte* scales, std::byte* block) {
  const uint64_t tokens = row_readers.size();
  const afdlink_row_format format = layout.row_format();
  std::copy_n(routes, tokens * layout.topk, reinterpret_cast<Route*>(block));
  for (uint64_t token = 0; token < tokens; ++token) {
    if (row_readers[token] == 0) continue;
    std::byte* row = block + layout.rows_offset(tokens) + token * format.row_stride;
    if (layout.quantised() && scales == nullptr) {
      quantise_row(layout, x + token * layout.plain_row_bytes(), reinterpret_cast<uint8_t*>(row),
                   row + format.scales_offset);
    } else {
      std::memcpy(row, x + token * format.value_bytes, format.value_bytes);
      std::copy_n(scales + token * format.scale_bytes, format.scale_bytes, row + format.scales_offset);
    }
  }
}

void permute(const RoutedLayout& layout, const afdlink_plan& plan, const Arrangement& arrangement,
             const RowTargets& targets) {
  const afdlink_row_format& format = plan.format;
  const uint32_t unit = layout.format().unit_scales;
  const bool transposes = targets.scales != nullptr && targets.scale_stride != 0;
  std::byte* const scales = transposes ? nullptr : targets.scales;
  if (targets.tokens != nullptr || scales != nullptr) gather_rows(plan, arrangement.layout, targets.tokens, scales);
  gather_picks(plan, plan.local_ids, -1, targets.topk_ids);
  gather_picks(plan, plan.weights, 0.0F, targets.topk_weights);
  const bool masked = arrangement.layout == Layout::kMasked;
  if (transposes && !masked) transpose_scales(plan, targets, unit, 0, plan.rows);
  if (arrangement.align == 1 && targets.m_indices == nullptr && !(transposes && masked)) return;

  for_each_run(plan, arrangement, [&](int64_t first, int64_t rows, int64_t padded, int32_t expert) {
    if (transposes && masked) transpose_scales(plan, targets, unit, first, first + padded);
    if (targets.m_indices != nullptr)
      std::fill_n(std::fill_n(targets.m_indices + first, rows, expert), padded - rows, -1);
    if (targets.tokens != nullptr)
      std::memset(targets.tokens + (first + rows) * format.value_bytes, 0, (padded - rows) * format.value_bytes);
    // Every row's scales start at the unit's first byte: they are whole floats, or all of its bytes are the same.
    for (uint64_t at = (first + rows) * format.scale_bytes;
         scales != nullptr && at < (first + padded) * format.scale_bytes; ++at) {
      scales[at] = static_cast<std::byte>(unit >> at % 4 * 8);
    }
  });
}

void reduce(const RoutedLayout& layout, const afdlink_plan& plan, Layout rows, int sender, const std::byte* y) {
  const uint64_t bytes = layout.plain_row_bytes();
  const int32_t tokens = plan.blocks[sender].tokens;
  // A token's terms, whose rows the token before it prefetches.
  const auto list_terms = [&](int32_t token, std::array<Term, kMaxTopk>& terms) {
    size_t count = 0;
    for (int64_t pick = afdlink_plan_pick(&plan, sender, token, 0), end = pick + plan.topk; pick < end; ++pick) {
      if (const int32_t offset = plan.token_offsets[pick]; offset >= 0)
        terms[count++] = {y + offset * bytes, plan.weights[pick]};
    }
    return std::span(terms).first(count);
  };
  std::array<std::array<Term, kMaxTopk>, 2> storage;
  std::span<Term> terms;
  std::byte* reply = nullptr;
  for (int32_t token = 0, turn = 0; token <= tokens; ++token) {
    const std::span<Term> next = token < tokens ? list_terms(token, storage[turn]) : terms;
    if (next.empty()) continue;
    for (size_t k = 0; k < terms.size(); ++k) terms[k].next_row = next[std::min(k, next.size() - 1)].row;
    if (!terms.empty() && rows == Layout::kTokens) std::memcpy(reply, terms[0].row, bytes);
    if (!terms.empty() && rows != Layout::kTokens) sum_rows(layout.dtype, 0.0F, terms, layout.hidden, reply);
    terms = next;
    turn = 1 - turn;
    reply = reinterpret_cast<std::byte*>(afdlink_plan_reply(&plan, sender, token));
  }
}

std::span<const uint64_t> list_writers(const RoutedLayout& layout, const std::byte* block, uint64_t tokens,
                                       uint64_t members, std::span<uint64_t> room) {
  const auto* routes = reinterpret_cast<const volatile uint64_t*>(block);  // The sender may be rewriting them.
  size_t rows = 0;
  for (uint64_t token = 0; token < tokens; ++token) {
    uint64_t writers = 0;
    for (uint64_t k = 0; k < layout.topk; ++k) writers |= std::bit_cast<Route>(uint64_t{*routes++}).mask() & members;
    if (writers != 0) room[rows++] = writers;
  }
  return room.first(rows);
}

std::array<uint32_t, kMaxFfnRanks> count_rows(std::span<const uint64_t> row_readers, const Replies& replies) {
  std::array<uint32_t, kMaxFfnRanks> rows{};
  for (const uint64_t readers : row_readers) {
    for (uint64_t rest = sources_of(readers, replies); rest != 0; rest &= rest - 1) ++rows[std::countr_zero(rest)];
  }
  return rows;
}

void combine(const RoutedLayout& layout, std::span<const uint64_t> row_readers, const Replies& replies,
             std::byte* out) {
  const uint64_t bytes = layout.plain_row_bytes();
  std::array<const std::byte*, kMaxFfnRanks> next_rows;
  std::ranges::copy(replies.blocks, next_rows.begin());
  const auto take_rows = [&](uint64_t sources, std::span<Term> terms) {
    size_t count = 0;
    for (; sources != 0; sources &= sources - 1) {
      const std::byte*& row = next_rows[std::countr_zero(sources)];
      terms[count++] = {row, 1.0F, row + bytes};
      row += bytes;
    }
    return terms.first(count);
  };

  std::array<Term, kMaxFfnRanks> terms;
  for (const uint64_t readers : row_readers) {
    const uint64_t sources = sources_of(readers, replies);
    const uint64_t leaders = replies.groups == nullptr ? 0 : leaders_of(sources, *replies.groups);
    if (std::popcount(leaders) < 2) {
      add_replies(layout, take_rows(sources, terms), std::exchange(out, out + bytes));
      continue;
    }
    size_t count = 0;
    std::byte* group_sum = replies.group_sums;
    for (uint64_t rest = leaders; rest != 0; rest &= rest - 1, ++count) {
      const auto parts =
          take_rows(sources & (*replies.groups)[std::countr_zero(rest)], std::span(terms).subspan(count));
      if (parts.size() == 1) continue;
      add_replies(layout, parts, group_sum);
      terms[count] = {group_sum, 1.0F, group_sum};
      group_sum += bytes;
    }
    add_replies(layout, std::span(terms).first(count), std::exchange(out, out + bytes));
  }
}

}  // namespace afdlink::kernels
