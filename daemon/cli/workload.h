// A synthetic MoE model: seeded inputs and routings, small built-in experts, and what a layer must produce.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "afdlink/client/afdlink.h"

namespace afdlink::workload {

// One attention rank's input to one layer.
struct Tokens {
  // Values around zero, and distinct, evenly drawn experts whose weights add up to one.
  Tokens(const Group& group, int64_t count, uint64_t seed);
  void reroute(uint64_t seed);

  MutableTensor x() { return {values.data(), dtype_of(dtype), {count, hidden}}; }
  Tensor topk_ids() const { return {ids.data(), kInt32, {count, topk}}; }
  Tensor topk_weights() const { return {weights.data(), kFloat32, {count, topk}}; }

  int64_t count;
  int hidden;
  int topk;
  int experts;
  Float dtype;
  std::vector<std::byte> values;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

// The group's activation. Throws InvalidArgument, naming those that there are, if the built-in experts lack it.
using Activation = float (*)(float gate, float up);
Activation activation_of(const Group& group);

// A routed batch, in host memory.
struct ExpertRows {
  int layer;
  int64_t rows;
  std::span<const int> experts;
  std::span<const int64_t> offsets;
  std::span<const int64_t> counts;
  const void* tokens;
  const void* scales;
};

// Runs the built-in experts. The result lives in `storage`.
Tensor run_experts(const Group& group, const ExpertRows& batch, std::vector<std::byte>& storage);
Tensor run_experts(const Group& group, const Batch& batch, std::vector<std::byte>& storage);

// What `combine` must return, worked out token by token with no blocks and no vector kernels. `group` is resolved, and
// every replica in it is live.
std::vector<std::byte> expected_result(const Group& group, int attention_rank, int layer, const Tokens& tokens);

}  // namespace afdlink::workload
