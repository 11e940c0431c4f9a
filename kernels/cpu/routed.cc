#include "afdlink/kernels/cpu/routed.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "afdlink/kernels/cpu/rows.h"
#include "afdlink/kernels/numbers.h"

namespace afdlink::kernels {
namespace {

// A batch this large would not stay in a last-level cache until its experts read it.
constexpr uint64_t kStreamingBytes = 16 << 20;

float weight_at(const Routing& routing, uint64_t index) {
  return with_float(routing.weight_type, [&]<Float Type>() { return load<Type>(routing.weights, index); });
}

void fill_padding(const RoutedLayout& layout, const Rows& rows, std::byte* tokens, float* scales) {
  for (size_t expert = 0; expert < rows.offsets.size(); ++expert) {
    const uint64_t first = rows.offsets[expert] + rows.counts[expert];
    const uint64_t end = expert + 1 < rows.offsets.size() ? rows.offsets[expert + 1] : rows.total;
    if (first == end) continue;
    std::memset(tokens + first * layout.value_bytes(), 0, (end - first) * layout.value_bytes());
    std::fill(scales + first * layout.scale_count(), scales + end * layout.scale_count(), 1.0F);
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
      readers |= uint64_t{1} << routes[k].ffn_rank;
    }
    row_readers[token] = readers;
  }
  return std::nullopt;
}

void pack(const RoutedLayout& layout, const Route* routes, std::span<const uint64_t> row_readers, const std::byte* x,
          const float* scales, std::byte* block) {
  const uint64_t tokens = row_readers.size();
  std::copy_n(routes, tokens * layout.topk, reinterpret_cast<Route*>(block));
  for (uint64_t token = 0; token < tokens; ++token) {
    if (row_readers[token] == 0) continue;
    std::byte* row = block + layout.rows_offset(tokens) + token * layout.row_stride();
    auto* row_scales = reinterpret_cast<float*>(row + layout.scales_offset());
    if (layout.quantised() && scales == nullptr) {
      quantise_row(layout.dtype, x + token * layout.plain_row_bytes(), layout.hidden, reinterpret_cast<uint8_t*>(row),
                   row_scales);
    } else {
      std::memcpy(row, x + token * layout.value_bytes(), layout.value_bytes());
      std::copy_n(scales + token * layout.scale_count(), layout.scale_count(), row_scales);
    }
  }
}

Selection::Selection(uint64_t max_tokens, uint64_t topk, uint64_t local_experts) : local_experts_(local_experts) {
  picks_.reserve(contiguous_capacity(max_tokens, topk, local_experts, 1));
  tokens_.reserve(max_tokens);
}

bool Selection::read(const RoutedLayout& layout, const std::byte* block, uint64_t tokens, int ffn_rank) {
  picks_.clear();
  tokens_.clear();
  rows_ = block + layout.rows_offset(tokens);
  // Volatile, so that each route is loaded exactly once.
  const auto* routes = reinterpret_cast<const volatile uint64_t*>(block);
  for (uint32_t token = 0; token < tokens; ++token) {
    uint32_t picks = 0;
    for (uint64_t k = 0; k < layout.topk; ++k) {
      const auto route = std::bit_cast<Route>(uint64_t{*routes++});
      if (route.ffn_rank != ffn_rank) continue;
      if (route.local_expert >= local_experts_ || ++picks > local_experts_) return false;
      picks_.push_back({route.local_expert, route.weight, 0});
    }
    if (picks != 0) tokens_.push_back({token, picks});
  }
  return true;
}

void assign_rows(std::span<Selection* const> selections, uint64_t align, Rows& rows) {
  std::ranges::fill(rows.counts, 0);
  for (Selection* selection : selections) {
    for (Selection::Pick& pick : selection->picks()) pick.row = rows.counts[pick.local_expert]++;
  }
  uint64_t total = 0;
  for (size_t expert = 0; expert < rows.counts.size(); ++expert) {
    rows.offsets[expert] = static_cast<int64_t>(total);
    const uint64_t count = rows.counts[expert];
    total += align == 1 ? count : (count + align - 1) / align * align;
  }
  rows.total = total;
  for (Selection* selection : selections) {
    for (Selection::Pick& pick : selection->picks()) pick.row += rows.offsets[pick.local_expert];
  }
}

void permute(const RoutedLayout& layout, std::span<Selection* const> selections, const Rows& rows, std::byte* tokens,
             float* scales) {
  const bool streaming = rows.total * layout.value_bytes() >= kStreamingBytes;
  for (const Selection* selection : selections) {
    const Selection::Pick* picks = selection->picks().data();
    for (const Selection::Token& token : selection->tokens()) {
      const std::byte* row = selection->rows() + token.index * layout.row_stride();
      for (const Selection::Pick& pick : std::span(picks, token.picks)) {
        std::byte* target = tokens + pick.row * layout.value_bytes();
        if (streaming) {
          stream_row(row, layout.value_bytes(), target);
        } else {
          std::memcpy(target, row, layout.value_bytes());
        }
        std::copy_n(reinterpret_cast<const float*>(row + layout.scales_offset()), layout.scale_count(),
                    scales + pick.row * layout.scale_count());
      }
      picks += token.picks;
    }
  }
  if (streaming) finish_streaming();
  fill_padding(layout, rows, tokens, scales);
}

void reduce(const RoutedLayout& layout, const Selection& selection, const std::byte* y, std::byte* block) {
  std::array<Term, kMaxTopk> terms;
  const auto row_of = [&](const Selection::Pick& pick) { return y + pick.row * layout.plain_row_bytes(); };
  std::span<const Selection::Pick> picks = selection.picks();
  for (const Selection::Token& token : selection.tokens()) {
    for (size_t k = 0; k < token.picks; ++k) {
      terms[k] = {row_of(picks[k]), picks[k].weight, row_of(picks[std::min(k + token.picks, picks.size() - 1)])};
    }
    picks = picks.subspan(token.picks);
    sum_rows(layout.dtype, 0.0F, std::span(terms).first(token.picks), layout.hidden, block);
    block += layout.plain_row_bytes();
  }
}

void combine(const RoutedLayout& layout, std::span<const uint64_t> row_readers,
             std::span<const std::byte* const> replies, std::byte* out) {
  std::array<const std::byte*, kMaxFfnRanks> next_rows;
  std::ranges::copy(replies, next_rows.begin());
  std::array<Term, kMaxFfnRanks> terms;
  for (uint64_t readers : row_readers) {
    size_t count = 0;
    for (; readers != 0; readers &= readers - 1) {
      const std::byte*& row = next_rows[std::countr_zero(readers)];
      terms[count++] = {row, 1.0F, row + layout.plain_row_bytes()};
      row += layout.plain_row_bytes();
    }
    if (count == 0) {
      std::memset(out, 0, layout.plain_row_bytes());
    } else if (count == 1) {
      std::memcpy(out, terms[0].row, layout.plain_row_bytes());
    } else {
      sum_rows(layout.dtype, -0.0F, std::span(terms).first(count), layout.hidden, out);  // -0 + x is x, even for -0.
    }
    out += layout.plain_row_bytes();
  }
}

}  // namespace afdlink::kernels
