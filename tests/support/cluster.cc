#include "support/cluster.h"

#include <sys/wait.h>

#include <map>
#include <thread>

namespace afdlink::test {
namespace {

// A daemon that a sanitizer has caught out exits with another status.
void expect_clean_exit(LocalCluster& cluster) {
  for (int node = 0; node < std::ssize(cluster.sockets()); ++node) EXPECT_EQ(cluster.server(node).end(SIGTERM), 0);
  EXPECT_EQ(cluster.scheduler().end(SIGTERM), 0);
}

class SharedClusters : public ::testing::Environment {
 public:
  void TearDown() override {
    for (auto& [topology, cluster] : clusters) expect_clean_exit(cluster);
    clusters.clear();
  }

  std::map<std::string, LocalCluster> clusters;
};

auto* const kShared = static_cast<SharedClusters*>(::testing::AddGlobalTestEnvironment(new SharedClusters));

}  // namespace

std::vector<std::string> topologies() { return fabrics_under_test("local,tcp"); }

LocalClusterOptions options_for(const std::string& topology) {
  const Fabric fabric = fabric_named(topology);
  return {.executable = AFDLINK_EXECUTABLE,
          .nodes = topology == "local" ? 1 : 2,
          .transport = fabric.transport,
          .interfaces = fabric.interfaces,
          .hosts = fabric.hosts,
          .namespaces = fabric.namespaces,
          .log_level = "error",
          .server_flags = {"--queue-pairs", std::to_string(fabric.queue_pairs), "--pollers",
                           std::to_string(fabric.pollers)}};
}

LocalCluster& ClusterTest::cluster() {
  return kShared->clusters.try_emplace(GetParam(), options_for(GetParam())).first->second;
}

Group ClusterTest::small_group(int attention_ranks, int ffn_ranks) {
  static int groups = 0;
  return {.name = fmt::format("test {}", ++groups),
          .attention_ranks = attention_ranks,
          .ffn_ranks = ffn_ranks,
          .hidden = 8,
          .max_tokens = 8,
          .dtype = Float::kFloat32,
          .moe = Moe{.experts = 8, .topk = 2}};
}

LocalCluster& OwnClusterTest::cluster() { return cluster_ ? *cluster_ : cluster_.emplace(options_for(GetParam())); }

void OwnClusterTest::TearDown() { expect_clean_exit(cluster()); }

Frozen::Frozen(const ChildProcess& process) : pid_(process.pid()) {
  int status = 0;
  EXPECT_EQ(::kill(pid_, SIGSTOP), 0);
  EXPECT_TRUE(::waitpid(pid_, &status, WUNTRACED) == pid_ && WIFSTOPPED(status));
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = now() + kLong;
  while (!condition()) {
    if (now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

Handle dispatch(Attention& attention, workload::Tokens& tokens, int stage, int layer) {
  return attention.dispatch(tokens.x(), tokens.topk_ids(), tokens.topk_weights(), {.stage = stage, .layer = layer});
}

std::vector<std::byte> combine(Attention& attention, const Handle& handle, TimeLimit timeout) {
  const Group& group = attention.group();
  std::vector<std::byte> result(routed_layout(group).reply_bytes(handle.tokens), std::byte{0xee});
  attention.combine(handle, {result.data(), dtype_of(group.dtype), {handle.tokens, group.hidden}}, timeout);
  return result;
}

void answer(Ffn& ffn, Batch& batch) {
  std::vector<std::byte> storage;
  ffn.respond(batch, workload::run_experts(ffn.group(), batch, storage));
}

void serve_one(Ffn& ffn, const ReceiveOptions& options) {
  Batch batch = ffn.receive(options);
  answer(ffn, batch);
}

Tensor tensor_of(const Numbers& numbers) { return {numbers.data(), kInt32, {std::ssize(numbers)}}; }

Numbers numbers_of(const Tensor& tensor) {
  const auto* first = static_cast<const int32_t*>(tensor.data);
  return {first, first + byte_size(tensor.dtype, tensor.shape).value_or(0) / sizeof(int32_t)};
}

Handle send(Attention& attention, const Numbers& numbers, const SendOptions& options) {
  return attention.send(std::array{tensor_of(numbers)}, options);
}

void echo(Ffn& ffn, Batch& batch) { ffn.respond(batch, batch.tensors()); }

void echo_one(Ffn& ffn, const ReceiveOptions& options) {
  Batch batch = ffn.receive(options);
  echo(ffn, batch);
}

Numbers first_reply(Attention& attention, const Handle& handle) {
  return numbers_of(attention.wait(handle)[0].tensors[0]);
}

std::vector<int> senders_of(const Batch& batch) {
  std::vector<int> senders;
  for (const OpenRequest& request : batch.requests()) senders.push_back(request.sender);
  return senders;
}

}  // namespace afdlink::test
