#include "afdlink/daemon/cli/demo_ranks.h"

#include <string_view>

#include "afdlink/daemon/cli/workbench.h"

namespace afdlink::cli {
namespace {

uint64_t seed(int rank, int layer, int stage) {
  return (uint64_t{1} * layer * kMaxAttentionRanks + rank) * kMaxStages + stage;
}

uint64_t digest(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

// An attention rank whose stages' tokens are on the host, wherever its kernels run.
class CpuSender {
 public:
  CpuSender(const Group& group, const Seat& seat) : attention_(group, seat.rank, {seat.socket, kPatience}) {
    attention_.wait_ready();
  }

  void dispatch(workload::Tokens& tokens, const DispatchOptions& options) {
    attention_.dispatch(tokens.x(), tokens.topk_ids(), tokens.topk_weights(), options);
  }
  void combine(workload::Tokens& tokens, int stage) { attention_.combine(attention_.open_request(stage), tokens.x()); }

 private:
  Attention attention_;
};

class GpuSender {
 public:
  GpuSender(const Group& group, const Seat& seat, const gpu::DeviceOptions& device)
      : bench_(device.device),
        x_(bench_.zeros(dtype_of(group.dtype), {group.max_tokens, group.hidden})),
        ids_(bench_.zeros(kInt32, {group.max_tokens, group.moe.value().topk})),
        weights_(bench_.zeros(kFloat32, ids_.shape)),
        attention_(group, seat.rank, device, {seat.socket, kPatience}) {
    attention_.wait_ready();
  }

  void dispatch(workload::Tokens& tokens, const DispatchOptions& options) {
    bench_.overwrite(x_, tokens.x());
    bench_.overwrite(ids_, tokens.topk_ids());
    bench_.overwrite(weights_, tokens.topk_weights());
    attention_.dispatch(bench_.stream(), x_, ids_, weights_, options);
  }

  void combine(workload::Tokens& tokens, int stage) {
    attention_.combine(bench_.stream(), attention_.last_request(stage), x_);
    tokens.values = bench_.download(x_);
    attention_.check();
  }

 private:
  workload::Workbench bench_;
  MutableTensor x_;
  MutableTensor ids_;
  MutableTensor weights_;
  gpu::Attention attention_;
};

void decode_with(auto&& sender, const Group& group, int rank, const Scoreboard& board) {
  std::vector<workload::Tokens> stages;
  stages.reserve(group.stages);
  for (int stage = 0; stage < group.stages; ++stage) stages.emplace_back(group, group.max_tokens, seed(rank, 0, stage));

  for (int layer = 0; layer <= board.layers(); ++layer) {
    for (int stage = 0; stage < group.stages; ++stage) {
      workload::Tokens& tokens = stages[stage];
      if (layer > 0) {
        sender.combine(tokens, stage);
        Scoreboard::Exchange& previous = board.exchange(rank, layer - 1, stage);
        previous.finished = now();
        previous.digest = digest(tokens.values);
        ++board.totals().decoded;
      }
      if (layer == board.layers()) continue;
      tokens.reroute(seed(rank, layer, stage));
      Scoreboard::Exchange& next = board.exchange(rank, layer, stage);
      next.started = now();
      sender.dispatch(tokens, {.stage = stage, .layer = layer});
      next.dispatched = now();
    }
  }
}

}  // namespace

Scoreboard::Scoreboard(const Group& group, int layers)
    : layers_(layers),
      stages_(group.stages),
      exchanges_(static_cast<size_t>(group.attention_ranks) * layers * stages_) {
  const uint64_t bytes = sizeof(Totals) + exchanges_ * sizeof(Exchange);
  memory_ = Mapping(create_shared_memory("afdlink-demo", bytes).get(), 0, bytes, Access::kWrite);
}

void decode(const Group& group, const Seat& seat, const Scoreboard& board) {
  if (seat.gpu) return decode_with(GpuSender(group, seat, *seat.gpu), group, seat.rank, board);
  decode_with(CpuSender(group, seat), group, seat.rank, board);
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

void serve_experts(const Group& group, const Seat& seat, const Scoreboard& board) {
  const auto report = [&](int64_t rows, Nanos time) {
    board.totals().expert_rows += rows;
    board.totals().expert_ns += time.count();
  };
  if (seat.gpu) workload::serve_on_gpu(group, seat.rank, *seat.gpu, seat.socket, report);
  Ffn ffn(group, seat.rank, {{.socket = seat.socket}});
  std::vector<std::byte> storage;
  while (true) {
    Batch batch = ffn.receive();
    const Nanos start = now();
    const Tensor y = workload::run_experts(group, batch, storage);
    report(batch.rows(), now() - start);
    ffn.respond(batch, y);
  }
}

}  // namespace afdlink::cli
