// Fixtures with real daemons. The ranks live in the test's own process unless it forks them.
#pragma once

#include <functional>
#include <span>

#include "afdlink/daemon/cli/local_cluster.h"
#include "afdlink/daemon/cli/workload.h"
#include "support/expect.h"
#include "support/fabric.h"

namespace afdlink::test {

inline constexpr Seconds kLong{60};     // For what must happen.
inline constexpr Seconds kBrief{0.05};  // For what must not.

// "local" has one node. Any other fabric has two, with attention ranks on the first and FFN ranks on the second.
std::vector<std::string> topologies();
LocalClusterOptions options_for(const std::string& topology);

// Tests of one topology share a cluster, and each has groups of its own.
class ClusterTest : public ::testing::TestWithParam<std::string> {
 protected:
  void TearDown() override { cluster().check(); }

  virtual LocalCluster& cluster();
  const std::string& socket(Role role) {
    return role == Role::kFfn ? cluster().sockets().back() : cluster().sockets()[0];
  }

  // float32 and unquantised, with 8 values per token, 8 experts, top-2 and room for 8 tokens.
  static Group small_group(int attention_ranks = 1, int ffn_ranks = 1);
  Attention attention(const Group& group, int rank = 0) { return {group, rank, {socket(Role::kAttention), kLong}}; }
  Ffn ffn(const Group& group, int rank = 0) { return {group, rank, {{socket(Role::kFfn), kLong}}}; }
};

// For tests that kill daemons.
class OwnClusterTest : public ClusterTest {
 protected:
  void TearDown() override;
  LocalCluster& cluster() override;

 private:
  std::optional<LocalCluster> cluster_;
};

#define FOR_EACH_TOPOLOGY(Suite) \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(topologies()), [](const auto& test) { return test.param; })

// Stops a process for as long as it lives.
class Frozen {
 public:
  explicit Frozen(const ChildProcess& process);
  Frozen(const Frozen&) = delete;
  Frozen& operator=(const Frozen&) = delete;
  ~Frozen() { ::kill(pid_, SIGCONT); }

 private:
  pid_t pid_;
};

void wait_ready(auto&... ranks) { (ranks.wait_ready(), ...); }
[[nodiscard]] bool eventually(const std::function<bool()>& condition);

Handle dispatch(Attention& attention, workload::Tokens& tokens, int stage = 0, int layer = 0);
std::vector<std::byte> combine(Attention& attention, const Handle& handle, TimeLimit timeout = {});
// Answers with the built-in experts.
void answer(Ffn& ffn, Batch& batch);
void serve_one(Ffn& ffn, const ReceiveOptions& options = {});

// Dense exchanges of one int32 tensor.
using Numbers = std::vector<int32_t>;
Tensor tensor_of(const Numbers& numbers);
Numbers numbers_of(const Tensor& tensor);
Handle send(Attention& attention, const Numbers& numbers, const SendOptions& options = {});
void echo(Ffn& ffn, Batch& batch);
void echo_one(Ffn& ffn, const ReceiveOptions& options = {});
Numbers first_reply(Attention& attention, const Handle& handle);
std::vector<int> senders_of(const Batch& batch);

}  // namespace afdlink::test
