// Checks on what callers pass, which are the same on the CPU and the GPU. They throw InvalidArgument.
#pragma once

#include "afdlink/client/attention.h"
#include "afdlink/client/ffn.h"
#include "afdlink/client/rank.h"
#include "afdlink/proto/dense.h"

namespace afdlink {

// A group's placement, by expert.
struct ReplicaTable {
  explicit ReplicaTable(const Group& group);
  kernels::Replicas view() const { return {std::ssize(starts) - 1, starts.data(), routes.data()}; }

  std::vector<uint32_t> starts;
  std::vector<Route> routes;
};

kernels::Routing check_dispatch(const Rank& rank, const Tensor& x, const Tensor& ids, const Tensor& weights,
                                const std::optional<Tensor>& scales);
// For an id that could not be routed. If it is in range, its replicas are lost, and this throws PeerLost.
[[noreturn]] void refuse_route(const Group& group, const View& view, uint64_t token, int64_t id);
uint64_t readers_of(const Rank& rank, const SendOptions& options);

// Sets `wanted`, which has an entry per attention rank.
void mark_senders(std::optional<std::span<const int>> senders, std::span<uint8_t> wanted);

DensePlan plan_reply(const Rank& rank, std::span<const Tensor> tensors, std::byte* block);
// `requests` are in rank order.
std::byte* reply_block_of(const Rank& rank, std::span<const OpenRequest> requests, int sender);
// Every reply is checked before any is sent.
void check_replies(const Rank& rank, std::span<const OpenRequest> requests, std::span<const RankTensors> replies);

}  // namespace afdlink
