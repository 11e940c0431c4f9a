#include "gpu/fixture.h"

#include <cmath>
#include <cstring>

#include "afdlink/proto/messages.h"

namespace afdlink::test {

std::vector<Setting> settings() {
  if (const char* real = ::secure_getenv("AFDLINK_TEST_DEVICE"))
    return {{real, 1, "host"}, {real, 1, "device"}, {real, 2, "auto"}};
  return {{"emulated32", 1, "device"}, {"emulated32", 2, "host"}, {"emulated64", 1, "host"}, {"emulated64", 2, "auto"}};
}

std::vector<Setting> settings_beside_cpu_ranks() {
  std::vector<Setting> all = settings();
  std::erase_if(all, [](const Setting& setting) { return !setting.emulated() && setting.memory == "device"; });
  return all;
}

GpuTest::GpuTest()
    : cluster_(
          {.executable = AFDLINK_EXECUTABLE, .nodes = GetParam().nodes, .transport = "tcp", .log_level = "error"}) {}

void GpuTest::TearDown() {
  for (int node = 0; node < GetParam().nodes; ++node) EXPECT_EQ(cluster_.server(node).end(SIGTERM), 0);
}

Group GpuTest::small_group(int attention_ranks, int ffn_ranks) {
  struct Groups : ClusterTest {
    using ClusterTest::small_group;
  };
  return Groups::small_group(attention_ranks, ffn_ranks);
}

std::unique_ptr<ChildProcess> GpuTest::start_ffn(const Group& group, int rank) {
  const std::string claim = encode(Claim{.group = group, .rank = rank, .memory = {.device = device().device}});
  return std::make_unique<ChildProcess>(
      std::vector<std::string>{AFDLINK_GPU_PEER, claim, socket(Role::kFfn), device().memory}, STDERR_FILENO);
}

Handle GpuAttention::dispatch(workload::Tokens& tokens, int stage, int layer) {
  return rank.dispatch(stream(), upload(tokens.x()), upload(tokens.topk_ids()), upload(tokens.topk_weights()),
                       {.stage = stage, .layer = layer});
}

MutableTensor GpuAttention::start_combine(const Handle& handle, TimeLimit timeout) {
  const MutableTensor out = zeros(dtype_of(rank.group().dtype), {handle.tokens, rank.group().hidden});
  rank.combine(stream(), handle, out, timeout);
  return out;
}

std::vector<std::byte> GpuAttention::combine(const Handle& handle, TimeLimit timeout) {
  const MutableTensor out = start_combine(handle, timeout);
  settle();
  return download(out);
}

Handle GpuAttention::send(const Numbers& numbers, const SendOptions& options) {
  return rank.send(stream(), std::array<Tensor, 1>{upload(tensor_of(numbers))}, options);
}

MutableTensor GpuAttention::start_wait(const Handle& handle, int64_t count, TimeLimit timeout) {
  const std::array out{zeros(kInt32, {count})};
  rank.wait(stream(), handle, std::array{gpu::RankOutputs{0, out}}, timeout);
  return out[0];
}

Numbers GpuAttention::wait(const Handle& handle, int64_t count, TimeLimit timeout) {
  const MutableTensor out = start_wait(handle, count, timeout);
  settle();
  return download<int32_t>(out);
}

GpuFfn::Received GpuFfn::receive(const gpu::Lockstep& options) {
  const gpu::Destination place = destination(rank, rank.shapes(options));
  return {rank.receive(stream(), options, place), place};
}

GpuFfn::Received GpuFfn::accept(const ReceiveOptions& options) {
  gpu::Batch batch = rank.accept(stream(), options);
  const gpu::Destination place = destination(rank, batch.shapes());
  rank.read(stream(), batch, place);
  return {std::move(batch), place};
}

std::vector<int> GpuFfn::senders(const Received& received) const {
  const std::vector<int64_t> values = download<int64_t>(received.destination.index);
  const int ranks = rank.group().attention_ranks;
  std::vector<int> live;
  for (int sender = 0; sender < ranks; ++sender) {
    if (values[values.size() - 1 - ranks + sender] != 0) live.push_back(sender);
  }
  return live;
}

std::vector<int> GpuFfn::answer(Received& received) {
  const MutableTensor y = zeros(dtype_of(rank.group().dtype), {received.batch.rows(), rank.group().hidden});
  run_experts(rank, index, received.destination, y);
  rank.respond(stream(), received.batch, y);
  return senders(received);
}

std::vector<int> GpuFfn::serve_one(const gpu::Lockstep& options) {
  Received received = receive(options);
  return answer(received);
}

bool is_all_nan(const std::vector<std::byte>& float32s) {
  std::vector<float> values(float32s.size() / sizeof(float));
  std::memcpy(values.data(), float32s.data(), float32s.size());
  return !values.empty() && std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

}  // namespace afdlink::test
