#include "afdlink/client/arguments.h"

#include <algorithm>
#include <bitset>

#include "afdlink/base/bits.h"

namespace afdlink {
namespace {

// Scales of E8M0 and pairs of 4-bit values may come as bytes, or under their own names.
void expect_rows(const char* name, const Tensor& tensor, Dtype dtype, int64_t rows, uint64_t row_bytes) {
  const bool named = dtype == kUint8 && (tensor.dtype == kE8m0 || tensor.dtype == kFp4Pair);
  expect_tensor(name, tensor, named ? tensor.dtype : dtype, {rows, static_cast<int64_t>(row_bytes * 8 / dtype.bits)});
}

}  // namespace

ReplicaTable::ReplicaTable(const Group& group) : starts{0} {
  if (!group.moe) return;
  std::vector<std::vector<Route>> by_expert(group.moe->experts);
  for (uint16_t ffn = 0; const std::vector<int>& ids : group.moe->placement) {
    for (uint16_t local = 0; const int id : ids) by_expert[id].push_back({ffn, local++});
    ++ffn;
  }
  for (const std::vector<Route>& replicas : by_expert) {
    routes.insert(routes.end(), replicas.begin(), replicas.end());
    starts.push_back(routes.size());
  }
}

kernels::Routing check_dispatch(const Rank& rank, const Tensor& x, const Tensor& ids, const Tensor& weights,
                                const std::optional<Tensor>& scales) {
  const Group& group = rank.group();
  if (!group.moe) throw InvalidArgument("group '{}' has no moe, so it cannot dispatch", group.name);
  if (x.shape.size() != 2) throw InvalidArgument("x must be [tokens, {}], not {}", group.hidden, to_string(x.shape));
  const int64_t tokens = x.shape[0];
  if (tokens < 0 || tokens > group.max_tokens) {
    throw InvalidArgument("x has {} rows, and the group's max_tokens is {}", tokens, group.max_tokens);
  }
  const RoutedLayout& layout = rank.routed();
  const Dtype dtype = dtype_of(group.dtype);
  if (scales) {
    if (!layout.quantised()) throw InvalidArgument("scales need a group with a wire, such as fp8_e4m3");
    expect_rows("scales", *scales, scale_dtype(layout), tokens, layout.scale_bytes());
    expect_rows("x", x, value_dtype(layout), tokens, layout.value_bytes());
  } else if (layout.quantised() && !layout.format().fused) {
    throw InvalidArgument("rows must come as {} already, with their scales", to_string(layout.wire));
  } else {
    expect_tensor("x", x, dtype, {tokens, group.hidden});
  }
  expect_tensor("topk_ids", ids, ids.dtype == kInt32 ? kInt32 : kInt64, {tokens, group.moe->topk});
  expect_tensor("topk_weights", weights, weights.dtype == dtype ? dtype : kFloat32, ids.shape);
  return {.tokens = static_cast<uint64_t>(tokens),
          .ids = ids.data,
          .wide_ids = ids.dtype == kInt64,
          .weights = weights.data,
          .weight_type = weights.dtype == dtype ? group.dtype : Float::kFloat32,
          .sender = static_cast<uint64_t>(rank.rank())};
}

void refuse_route(const Group& group, const View& view, uint64_t token, int64_t id) {
  const Moe& moe = group.moe.value();
  if (id < 0 || id >= moe.experts) {
    throw InvalidArgument("token {} has expert id {}; ids must be from 0 to {}, or -1 for none", token, id,
                          moe.experts - 1);
  }
  const auto holds = [&](int ffn) { return std::ranges::count(moe.placement[ffn], id) != 0; };
  throw PeerLost("expert {} has no live replica: it is on {}", id, view.describe_all(Role::kFfn, holds));
}

uint64_t readers_of(const Rank& rank, const SendOptions& options) {
  if (!options.to) return low_bits(rank.peers());
  uint64_t readers = 0;
  for (const int ffn : *options.to) {
    check_range("a rank in `to`", ffn, 0, rank.peers() - 1);
    readers |= bit(ffn);
  }
  return readers;
}

void mark_senders(std::optional<std::span<const int>> senders, std::span<uint8_t> wanted) {
  if (senders && senders->empty()) throw InvalidArgument("senders is empty");
  std::ranges::fill(wanted, senders ? 0 : 1);
  for (const int sender : senders.value_or(std::span<const int>())) {
    check_range("a rank in senders", sender, 0, std::ssize(wanted) - 1);
    wanted[sender] = 1;
  }
}

DensePlan plan_reply(const Rank& rank, std::span<const Tensor> tensors, std::byte* block) {
  return {tensors, block, rank.group().reply_bytes.value_or(0), "reply_bytes"};
}

std::byte* reply_block_of(const Rank& rank, std::span<const OpenRequest> requests, int sender) {
  const auto request = std::ranges::lower_bound(requests, sender, {}, &OpenRequest::sender);
  if (request == requests.end() || request->sender != sender) {
    throw InvalidArgument("attention {} has no request in this batch", sender);
  }
  return rank.payload(first_block(rank.group(), Role::kFfn, sender) + request->stage);
}

void check_replies(const Rank& rank, std::span<const OpenRequest> requests, std::span<const RankTensors> replies) {
  std::bitset<kMaxAttentionRanks> given;
  for (const RankTensors& reply : replies) {
    std::byte* block = reply_block_of(rank, requests, reply.rank);
    if (given[reply.rank]) throw InvalidArgument("attention {} has two replies", reply.rank);
    given.set(reply.rank);
    plan_reply(rank, reply.tensors, block).check_sources();
  }
  for (const OpenRequest& request : requests) {
    if (!given[request.sender]) throw InvalidArgument("there is no reply for attention {}", request.sender);
  }
}

}  // namespace afdlink
