#include "afdlink/daemon/cli/workload.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numbers>
#include <random>

#include "afdlink/kernels/reference.h"

namespace afdlink::workload {
namespace {

namespace reference = kernels::reference;

float silu(float x) { return x / (1 + std::exp(-x)); }
float gelu(float x) { return x * (1 + std::erf(x / std::numbers::sqrt2_v<float>)) / 2; }
float gelu_tanh(float x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi_v<float>) * (x + 0.044715F * x * x * x))) / 2;
}
float relu2(float x) { return x > 0 ? x * x : 0; }

template <auto Function>
float gated(float gate, float up) {
  return Function(gate) * up;
}
template <auto Function>
float plain(float gate, float /*up*/) {
  return Function(gate);
}

float swigluoai(float gate, float up) {
  constexpr float kLimit = 7, kAlpha = 1.702F;
  gate = std::min(gate, kLimit);
  return gate / (1 + std::exp(-kAlpha * gate)) * (std::clamp(up, -kLimit, kLimit) + 1);
}

constexpr auto kActivations =
    std::to_array<std::pair<std::string_view, Activation>>({{"silu", gated<silu>},
                                                            {"gelu", gated<gelu>},
                                                            {"gelu_tanh", gated<gelu_tanh>},
                                                            {"relu2", gated<relu2>},
                                                            {"silu_no_mul", plain<silu>},
                                                            {"gelu_no_mul", plain<gelu>},
                                                            {"gelu_tanh_no_mul", plain<gelu_tanh>},
                                                            {"relu2_no_mul", plain<relu2>},
                                                            {"swigluoai", swigluoai}});

// An expert of rank one: it scales and shifts its input by what its activation makes of the first few values.
void apply_expert(Activation activation, int expert, int layer, Float dtype, std::span<const float> input,
                  std::byte* output) {
  std::minstd_rand parameters(1 + static_cast<uint32_t>(expert) * 1009 + static_cast<uint32_t>(layer) * 7919);
  const auto next = [&] { return static_cast<float>(parameters() % 2001) / 1000 - 1; };
  float gate = 0;
  float up = 0;
  for (const float value : input.first(std::min<size_t>(input.size(), 16))) {
    gate += next() * value;
    up += next() * value;
  }
  const float gain = 1 + std::tanh(activation(gate, up)) / 4;
  const float shift = next() / 16;
  kernels::with_float(dtype, [&]<Float Type>() {
    const float* const values = input.data();
    for (size_t i = 0, size = input.size(); i < size; ++i) kernels::store<Type>(values[i] * gain + shift, output, i);
  });
}

bool comes_quantised(const RoutedLayout& layout) { return layout.quantised() && !layout.format().fused; }

// The experts dequantise only fp8_e4m3. Of another format they make numbers that depend on each of its bytes.
void decode_row(const RoutedLayout& layout, const uint8_t* values, const void* scales, std::span<float> row) {
  if (!layout.quantised()) return reference::widen(layout.dtype, values, row);
  if (layout.wire == Wire::kFp8E4m3) return reference::dequantise(values, static_cast<const float*>(scales), row);
  const uint64_t bits = layout.format().value_bits, scale_bytes = layout.scale_bytes();
  for (size_t i = 0; i < row.size(); ++i) {
    const uint8_t scale = static_cast<const uint8_t*>(scales)[i % scale_bytes];
    row[i] = static_cast<float>(static_cast<int8_t>(values[i * bits / 8] + scale)) / 128;
  }
}

// A token's row, as an expert finds it.
void receive_row(const RoutedLayout& layout, const Input& input, int64_t token, std::span<float> row) {
  const auto* given = static_cast<const uint8_t*>(input.x.data);
  if (input.scales) {
    const auto* scales = static_cast<const uint8_t*>(input.scales->data);
    return decode_row(layout, given + token * layout.value_bytes(), scales + token * layout.scale_bytes(), row);
  }
  reference::widen(layout.dtype, given + token * layout.plain_row_bytes(), row);
  if (!layout.quantised()) return;
  std::vector<uint8_t> values(layout.value_bytes());
  std::vector<float> scales(layout.scale_count());
  reference::quantise(row, values.data(), scales.data(), layout.wire);
  decode_row(layout, values.data(), scales.data(), row);
}

// A token's distinct experts with their weights, in k order, for each FFN rank that serves some.
using Assignment = std::map<int, std::vector<std::pair<int, float>>>;

Assignment assign(const Tokens& tokens, int64_t token, int sender, const std::vector<std::vector<int>>& holders) {
  Assignment assignment;
  for (int64_t index = token * tokens.topk; index < (token + 1) * tokens.topk; ++index) {
    const int id = tokens.ids[index];
    if (id == -1) continue;
    auto& picks = assignment[holders[id][(token + sender) % holders[id].size()]];
    const auto known = std::ranges::find(picks, id, &std::pair<int, float>::first);
    if (known == picks.end()) {
      picks.emplace_back(id, tokens.weights[index]);
    } else {
      known->second += tokens.weights[index];
    }
  }
  return assignment;
}

}  // namespace

Activation activation_of(const Group& group) {
  const std::string& name = group.moe.value().activation;
  std::string names;
  for (const auto& [known, activation] : kActivations) {
    if (known == name) return activation;
    names += (names.empty() ? "" : ", ") + std::string(known);
  }
  throw InvalidArgument("the built-in experts have no activation '{}'; choose from {}", name, names);
}

Tokens::Tokens(const Group& group, int64_t token_count, uint64_t seed)
    : count(token_count),
      hidden(group.hidden),
      topk(group.moe.value_or(Moe{}).topk),
      experts(group.moe.value_or(Moe{}).experts),
      dtype(group.dtype),
      values(count * hidden * size_of(dtype)),
      ids(count * topk),
      weights(count * topk) {
  std::mt19937_64 random(seed);
  std::vector<float> all(count * hidden);
  std::ranges::generate(all, [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  reference::narrow(dtype, all, values.data());
  reroute(seed);
}

void Tokens::reroute(uint64_t seed) {
  std::mt19937_64 random(seed);
  for (int64_t first = 0; first < count * topk; first += topk) {
    float total = 0;
    for (int k = 0; k < topk; ++k) {
      int32_t& id = ids[first + k];
      do {
        id = k < experts ? static_cast<int32_t>(random() % experts) : -1;
      } while (id != -1 && std::find(&ids[first], &id, id) != &id);
      total += weights[first + k] = static_cast<float>(1 + random() % 16);
    }
    for (int k = 0; k < topk; ++k) weights[first + k] /= total;
  }
}

Input::Input(const RoutedLayout& layout, const std::byte* rows, int64_t count)
    : x{rows, dtype_of(layout.dtype), {count, static_cast<int64_t>(layout.hidden)}} {
  if (!comes_quantised(layout)) return;
  const RowTensors like = RowShapes(layout, 1, {}, count).tensors();
  x = {rows, like.tokens->dtype, like.tokens->shape};
  scales = {rows + count * layout.value_bytes(), like.scales->dtype, like.scales->shape};
}

IdleExperts::IdleExperts(const Group& group, int rank)
    : layout_(routed_layout(group)), memory_(Mapping::anonymous(layout_.reply_bytes(capacity(group, rank)))) {}

Tensor IdleExperts::outputs(const Batch& batch) {
  // Pages that were never written are all one page of zeros, which would never leave the cache.
  if (const uint64_t bytes = layout_.reply_bytes(batch.rows()); bytes > filled_)
    std::memset(memory_.data(), 0x3f, filled_ = bytes);
  return {memory_.data(), dtype_of(layout_.dtype), batch.shapes().outputs()};
}

Tensor run_experts(const Group& group, const ExpertRows& batch, std::vector<std::byte>& storage) {
  const RoutedLayout layout = routed_layout(group);
  const Activation activation = activation_of(group);
  storage.resize(std::max(storage.size(), layout.reply_bytes(batch.rows)));
  const auto* tokens = static_cast<const uint8_t*>(batch.tokens);
  const auto* scales = static_cast<const uint8_t*>(batch.scales);
  std::vector<float> input(layout.hidden);
  for (size_t local = 0; local < batch.experts.size(); ++local) {
    for (int64_t row = batch.offsets[local], end = row + batch.counts[local]; row < end; ++row) {
      decode_row(layout, tokens + row * layout.value_bytes(), scales + row * layout.scale_bytes(), input);
      apply_expert(activation, batch.experts[local], batch.layer, layout.dtype, input,
                   &storage[layout.reply_bytes(row)]);
    }
  }
  return {storage.data(), dtype_of(layout.dtype), {batch.rows, group.hidden}};
}

Tensor run_experts(const Group& group, const Batch& batch, std::vector<std::byte>& storage) {
  const ExpertRows rows{batch.layer(),
                        batch.rows(),
                        batch.experts(),
                        batch.offsets(),
                        batch.counts(),
                        batch.tokens().data,
                        batch.scales().value_or(MutableTensor{}).data};
  return run_experts(group, rows, storage);
}

std::vector<std::byte> expected_result(const Group& group, int attention_rank, int layer, const Tokens& tokens) {
  const RoutedLayout layout = routed_layout(group);
  const Activation activation = activation_of(group);
  std::vector<std::vector<int>> holders(tokens.experts);
  for (int ffn = 0; group.moe && ffn < group.ffn_ranks; ++ffn) {
    for (const int id : group.moe->placement[ffn]) holders[id].push_back(ffn);
  }

  const ReduceGroups groups = reduce_groups(group);
  std::vector<std::byte> result(tokens.values.size());
  std::vector<float> input(layout.hidden), reply(layout.hidden), total(layout.hidden);
  const Input sent(layout, tokens.values.data(), tokens.count);
  std::vector<std::byte> row(layout.plain_row_bytes());
  for (int64_t token = 0; token < tokens.count; ++token) {
    receive_row(layout, sent, token, input);
    const Assignment assignment = assign(tokens, token, attention_rank, holders);
    std::ranges::fill(total, assignment.empty() ? 0.0F : -0.0F);  // The first reply is kept as it is, even a -0.
    std::map<int, std::vector<float>> sums;                       // By the lowest rank of each reduce group.
    for (const auto& [ffn, picks] : assignment) {
      std::ranges::fill(reply, 0);
      for (const auto& [expert, weight] : picks) {
        apply_expert(activation, expert, layer, layout.dtype, input, row.data());
        reference::accumulate(layout.dtype, row.data(), weight, reply);
      }
      reference::narrow(layout.dtype, reply, row.data());
      std::vector<float>& sum = sums.try_emplace(std::countr_zero(groups[ffn]), layout.hidden, -0.0F).first->second;
      reference::accumulate(layout.dtype, row.data(), 1, sum);
    }
    for (const auto& [lowest, sum] : sums) {
      reference::narrow(layout.dtype, sum, row.data());
      reference::accumulate(layout.dtype, row.data(), 1, total);
    }
    reference::narrow(layout.dtype, total, &result[token * row.size()]);
  }
  return result;
}

}  // namespace afdlink::workload
