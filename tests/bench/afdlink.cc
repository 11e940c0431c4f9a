// afdlink through its C++ API. The extra arguments are the sockets of the attention and the FFN rank.
#include "afdlink/daemon/cli/workload.h"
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

void routed(const Run& run) {
  const Group group = run.routed_group();
  const auto attention = [&] {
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
  };
  const auto ffn = [&] {
    Ffn rank(group, 0, {{.socket = run.arguments.at(4)}});
    const Mapping outputs = expert_outputs(group);
    run.repeat([&] {
      Batch batch = rank.receive();
      rank.respond(batch, {outputs.data(), kBfloat16, {batch.rows(), run.hidden}});
    });
  };
  run_sides(attention, ffn);
}

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) {
  const afdlink::bench::Run run(argc, argv);
  if (run.name == "routed") {
    afdlink::bench::routed(run);
  } else {
    afdlink::bench::dense(run, run.name == "in-place", run.name != "copy");
  }
}
