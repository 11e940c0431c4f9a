#include "afdlink/daemon/cli/demo_ranks.h"

#include <string_view>

#include "afdlink/daemon/cli/workload.h"

namespace afdlink::cli {
namespace {

constexpr Seconds kPatience{300};  // Many ranks on few cores take long over a layer.

uint64_t seed(int rank, int layer, int stage) {
  return (uint64_t{1} * layer * kMaxAttentionRanks + rank) * kMaxStages + stage;
}

uint64_t digest(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace

Scoreboard::Scoreboard(const Group& group, int layers)
    : layers_(layers),
      stages_(group.stages),
      exchanges_(static_cast<size_t>(group.attention_ranks) * layers * stages_) {
  const uint64_t bytes = sizeof(Totals) + exchanges_ * sizeof(Exchange);
  memory_ = Mapping(create_shared_memory("afdlink-demo", bytes).get(), 0, bytes, Access::kWrite);
}

void decode(const Group& group, int rank, const std::string& socket, const Scoreboard& board) {
  Attention attention(group, rank, {.socket = socket, .timeout = kPatience});
  std::vector<workload::Tokens> stages;
  stages.reserve(group.stages);
  for (int stage = 0; stage < group.stages; ++stage) stages.emplace_back(group, group.max_tokens, seed(rank, 0, stage));
  attention.wait_ready();

  for (int layer = 0; layer <= board.layers(); ++layer) {
    for (int stage = 0; stage < group.stages; ++stage) {
      workload::Tokens& tokens = stages[stage];
      if (layer > 0) {
        attention.combine(attention.open_request(stage), tokens.x());
        Scoreboard::Exchange& previous = board.exchange(rank, layer - 1, stage);
        previous.finished = now();
        previous.digest = digest(tokens.values);
        ++board.totals().decoded;
      }
      if (layer == board.layers()) continue;
      tokens.reroute(seed(rank, layer, stage));
      Scoreboard::Exchange& next = board.exchange(rank, layer, stage);
      next.started = now();
      attention.dispatch(tokens.x(), tokens.topk_ids(), tokens.topk_weights(), {.stage = stage, .layer = layer});
      next.dispatched = now();
    }
  }
}

void check_results(const Group& group, int rank, const Scoreboard& board) {
  for (int stage = 0; stage < group.stages; ++stage) {
    workload::Tokens tokens(group, group.max_tokens, seed(rank, 0, stage));
    for (int layer = 0; layer < board.layers(); ++layer) {
      tokens.reroute(seed(rank, layer, stage));
      tokens.values = workload::expected_result(group, rank, layer, tokens);
      if (digest(tokens.values) != board.exchange(rank, layer, stage).digest) ++board.totals().wrong;
      ++board.totals().checked;
    }
  }
}

void serve_experts(const Group& group, int rank, const std::string& socket, const Scoreboard& board) {
  Ffn ffn(group, rank, {{.socket = socket}});
  std::vector<std::byte> storage;
  while (true) {
    Batch batch = ffn.receive();
    const Nanos start = now();
    const Tensor y = workload::run_experts(group, batch, storage);
    board.totals().expert_ns += (now() - start).count();
    board.totals().expert_rows += batch.rows();
    ffn.respond(batch, y);
  }
}

}  // namespace afdlink::cli
