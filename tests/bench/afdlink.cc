// afdlink through its C++ API. The extra arguments are the sockets of the attention and the FFN rank.
#include <numeric>

#include "afdlink/daemon/cli/local_cluster.h"
#include "harness.h"

namespace afdlink::bench {
namespace {

// Each side writes straight into its block, or into memory of its own that is then copied in. Both borrow what they
// receive.
void dense(const Run& run, bool request_in_place, bool reply_in_place) {
  const Group group{.name = "bench", .hidden = run.hidden, .max_tokens = run.tokens, .stages = 1};
  const auto attention = [&] {
    Attention rank(group, 0, {.socket = run.arguments.at(3)});
    const Mapping own = buffer(run.request_bytes);
    MutableTensor request{own.data(), kFp8E4m3, {run.tokens, run.hidden}};
    if (request_in_place) request = rank.reserve(std::array<Tensor, 1>{request})[0];
    const std::array<Tensor, 1> tensors{request};
    rank.wait_ready();
    run.measure([&] {
      dirty(request.data, run.request_bytes);
      touch(rank.wait(rank.send(tensors))[0].tensors[0].data, run.reply_bytes);
    });
  };
  const auto ffn = [&] {
    Ffn rank(group, 0, {{.socket = run.arguments.at(4)}});
    const Mapping own = buffer(run.reply_bytes);
    std::array<Tensor, 1> reply{{{own.data(), kBfloat16, {run.tokens, run.hidden}}}};
    run.repeat([&] {
      Batch batch = rank.receive();
      touch(batch.tensors()[0].tensors[0].data, run.request_bytes);
      void* data = reply_in_place ? rank.reserve(batch, 0, reply)[0].data : own.data();
      dirty(data, run.reply_bytes);
      reply[0].data = data;
      rank.respond(batch, std::array{RankTensors{0, reply}});
    });
  };
  run_sides(attention, ffn);
}

void send_routed(const Run& run, const Group& group) {
  Attention rank(group, 0, {.socket = run.arguments.at(3)});
  const workload::Tokens tokens(group, run.tokens, 1);
  const Mapping x = buffer(run.reply_bytes);
  const Mapping y = buffer(run.reply_bytes);
  std::ranges::copy(tokens.values, x.data());
  const Shape shape{run.tokens, run.hidden};
  rank.wait_ready();
  run.measure([&] {
    dirty(x.data(), x.size());
    const Handle handle = rank.dispatch({x.data(), kBfloat16, shape}, tokens.topk_ids(), tokens.topk_weights());
    rank.combine(handle, {y.data(), kBfloat16, shape});
    touch(y.data(), y.size());
  });
}

void serve_routed(const Run& run, const Group& group, int index) {
  Ffn rank(group, index, {{.socket = run.arguments.at(4)}});
  const Mapping outputs = expert_outputs(group);
  run.repeat([&] {
    Batch batch = rank.receive();
    rank.respond(batch, {outputs.data(), kBfloat16, {batch.rows(), run.hidden}});
  });
}

void routed(const Run& run) {
  const Group group = run.routed_group();
  run_sides([&] { send_routed(run, group); }, [&] { serve_routed(run, group, 0); });
}

void fan_out(const Run& run) {
  Group group = run.routed_group();
  if (run.name == "fan-out-reduced") {
    std::vector<int>& members = group.moe->reduce_groups.emplace_back(group.ffn_ranks);
    std::iota(members.begin(), members.end(), 0);
  }
  const std::vector sockets{run.arguments.at(3), run.arguments.at(4)};
  const uint64_t before = traffic_of(sockets).bytes;
  take_place(run, 1);
  std::deque<ChildProcess> ranks;
  for (int rank = 0; rank < group.ffn_ranks; ++rank) ranks.emplace_back([&] { serve_routed(run, group, rank); });
  take_place(run, 0);
  send_routed(run, group);
  fmt::print("{}\n", (traffic_of(sockets).bytes - before) / (run.warm_up + run.timed));
}

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) {
  const afdlink::bench::Run run(argc, argv);
  if (run.name == "routed") {
    afdlink::bench::routed(run);
  } else if (run.fan_out()) {
    afdlink::bench::fan_out(run);
  } else {
    afdlink::bench::dense(run, run.name == "in-place", run.name != "copy");
  }
}
