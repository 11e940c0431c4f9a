// The four steps of a routed exchange on the CPU: pack, permute, reduce, combine. They take block addresses, know
// nothing of where the blocks live, and allocate nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "afdlink/kernels/routing.h"

namespace afdlink::kernels {

// ---- pack (attention)

// An id that is out of range, or that has no replica.
struct Unroutable {
  uint64_t token;
  int64_t id;
};

// Fills routes[tokens][topk], and for each token the mask of FFN ranks that need its row. A repeated id keeps its first
// place, with the weights added.
std::optional<Unroutable> route(const RoutedLayout& layout, const Routing& routing, const Replicas& replicas,
                                const Standing* standings, Route* routes, uint64_t* row_readers);

// Writes a request. With `scales`, `x` is quantised already.
void pack(const RoutedLayout& layout, const Route* routes, std::span<const uint64_t> row_readers, const std::byte* x,
          const std::byte* scales, std::byte* block);

// ---- permute and reduce (FFN)

// Gathers the rows of a plan. Padding rows are zeros with scales of one.
void permute(const RoutedLayout& layout, const afdlink_plan& plan, const Arrangement& arrangement,
             const RowTargets& targets);

// Writes one sender's reply from the experts' outputs `y`, which has a row per row of the batch.
void reduce(const RoutedLayout& layout, const afdlink_plan& plan, Layout rows, int sender, const std::byte* y);

// For each of a request's tokens that has a route to one of `members`, the mask of those. It uses the start of `room`.
std::span<const uint64_t> list_writers(const RoutedLayout& layout, const std::byte* block, uint64_t tokens,
                                       uint64_t members, std::span<uint64_t> room);

// ---- combine (attention, and an FFN rank that sums its reduce group's replies)

struct Replies {
  std::span<const std::byte* const> blocks;  // By FFN rank.
  // With reduce groups:
  const ReduceGroups* groups = nullptr;
  uint64_t summers = 0;             // The ranks whose blocks hold their groups' sums.
  std::byte* group_sums = nullptr;  // Room for a row for each group of which one token can have two members.
};

// How many rows each block must have.
std::array<uint32_t, kMaxFfnRanks> count_rows(std::span<const uint64_t> row_readers, const Replies& replies);
void combine(const RoutedLayout& layout, std::span<const uint64_t> row_readers, const Replies& replies, std::byte* out);

}  // namespace afdlink::kernels
