// A MoE layer in small integers, whose result is the same whichever replica serves an expert. Each request has a number
// of its own, so that rows from any other request show.
#pragma once

#include <random>
#include <vector>

#include "afdlink/client/afdlink.h"

namespace afdlink::test {

// For float32 groups without quantisation.
struct ExactRequest {
  ExactRequest(const Group& group, int number, auto& random)
      : tokens(static_cast<int64_t>(random() % (group.max_tokens + 1))), hidden(group.hidden), topk(group.moe->topk) {
    for (int64_t i = 0; i < tokens * hidden; ++i) x.push_back(static_cast<float>(number % 4096 * 8 + i % 7 + 1));
    for (int64_t i = 0; i < tokens * topk; ++i) {
      ids.push_back(static_cast<int32_t>(random() % (group.moe->experts + 1)) - 1);
      weights.push_back(static_cast<float>(1 + random() % 4));
    }
  }

  Handle dispatch(Attention& attention, int stage) const {
    return attention.dispatch({x.data(), kFloat32, {tokens, hidden}}, {ids.data(), kInt32, {tokens, topk}},
                              {weights.data(), kFloat32, {tokens, topk}}, {.stage = stage});
  }

  // Returns whether the result is right.
  bool combine(Attention& attention, int stage, TimeLimit timeout) const {
    std::vector<float> result(x.size());
    attention.combine(attention.open_request(stage), {result.data(), kFloat32, {tokens, hidden}}, timeout);
    for (int64_t token = 0; token < tokens; ++token) {
      float factor = 0;
      for (int64_t i = token * topk; i < (token + 1) * topk; ++i) factor += weights[i] * static_cast<float>(ids[i] + 1);
      for (int64_t i = token * hidden; i < (token + 1) * hidden; ++i) {
        if (result[i] != factor * x[i]) return false;
      }
    }
    return true;
  }

  int64_t tokens;
  int64_t hidden;
  int64_t topk;
  std::vector<float> x;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

// Expert e multiplies by e + 1. The batch was received without gathering, so its rows are read only now.
inline void answer_exactly(Ffn& ffn, Batch& batch) {
  const int64_t hidden = ffn.group().hidden;
  std::vector<float> rows(batch.rows() * hidden);
  batch.gather({rows.data(), kFloat32, {batch.rows(), hidden}}, {});
  for (size_t local = 0; local < batch.experts().size(); ++local) {
    for (float& value : std::span(rows).subspan(batch.offsets()[local] * hidden, batch.counts()[local] * hidden)) {
      value *= static_cast<float>(batch.experts()[local] + 1);
    }
  }
  ffn.respond(batch, batch.tokens());
}

}  // namespace afdlink::test
