// A synthetic MoE model: seeded inputs and routings, small built-in experts, and what a layer must produce.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "afdlink/base/memory.h"
#include "afdlink/client/afdlink.h"

namespace afdlink::workload {

// DeepSeek-V3's.
inline constexpr int kExperts = 256;
inline constexpr int kTopk = 8;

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

// What `dispatch` takes for `count` plain rows. If it cannot quantise to the wire's format, their first bytes stand for
// the values and the next for the scales.
struct Input {
  Input(const RoutedLayout& layout, const std::byte* rows, int64_t count);

  Tensor x;
  std::optional<Tensor> scales;
};

// Leaves the experts' work out: the same ordinary numbers answer every batch. Only rows in use take up memory.
class IdleExperts {
 public:
  IdleExperts(const Group& group, int rank);

  Tensor outputs(const Batch& batch);

 private:
  RoutedLayout layout_;
  Mapping memory_;
  uint64_t filled_ = 0;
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

// `sorted` is not empty.
inline Nanos percentile(std::span<const Nanos> sorted, int percent) {
  return sorted[(sorted.size() - 1) * percent / 100];
}

}  // namespace afdlink::workload
