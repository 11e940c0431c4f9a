// How long recovery takes, at 128 tokens of 7168 on two nodes over TCP: bench_failover AFDLINK_EXECUTABLE
#include "afdlink/daemon/cli/local_cluster.h"
#include "afdlink/daemon/cli/workload.h"
#include "harness.h"

namespace afdlink::bench {
namespace {

constexpr int kTrials = 20;

class Failover {
 public:
  explicit Failover(const std::string& executable)
      : cluster_({.executable = executable, .nodes = 2, .transport = "tcp", .log_level = "error"}) {}

  // Both FFN ranks have every expert. Rank 1 is killed just before a dispatch.
  void kill_a_rank(const char* where, int node) {
    std::vector<Nanos> reported, replaced;
    const ChildProcess survivor([&] { serve(0, node); });
    for (int trial = 0; trial < kTrials; ++trial) {
      ChildProcess victim([&] { serve(1, node); });
      Attention attention = warm_attention();
      const Nanos start = now();
      ::kill(victim.pid(), SIGKILL);
      try {
        exchange(attention);
      } catch (const PeerLost&) {
        reported.push_back(now() - start);
        exchange(attention);
        replaced.push_back(now() - start);
      }
    }
    print(fmt::format("SIGKILL of an FFN rank to `PeerLost`, {}", where), reported);
    print(fmt::format("The same to the first result from a replica, {}", where), replaced);
  }

  // No error is caught here, so one that reached the caller would end the benchmark.
  void restart_daemons() {
    const ChildProcess first([&] { serve(0, 1); });
    const ChildProcess second([&] { serve(1, 1); });
    Attention attention = warm_attention();
    std::vector<Nanos> resumed, undisturbed, disturbed;
    for (int trial = 0; trial < kTrials; ++trial) {
      cluster_.server(trial % 2).end(SIGKILL);
      const Handle handle = dispatch(attention);
      const Nanos start = now();
      cluster_.start_server(trial % 2);
      attention.combine(handle, result_.x());
      resumed.push_back(now() - start);
    }
    const auto exchange_for = [&](Nanos length, std::vector<Nanos>& times) {
      for (const Nanos end = now() + length; now() < end;) times.push_back(exchange(attention));
    };
    for (int trial = 0; trial < kTrials / 4; ++trial) {
      exchange_for(700ms, undisturbed);
      cluster_.scheduler().end(SIGKILL);
      exchange_for(100ms, disturbed);
      cluster_.start_scheduler();
      exchange_for(600ms, disturbed);
    }
    print("A server's new start to the pending exchange's result", resumed);
    print("An exchange while the scheduler is killed and restarted", disturbed);
    print("An exchange while nothing happens", undisturbed);
  }

 private:
  static Group replicated_group() {
    Group group{.name = "failover", .ffn_ranks = 2, .hidden = 7168, .max_tokens = 128};
    group.moe = Moe{.experts = 256, .topk = 8, .wire = Wire::kFp8E4m3, .placement = {{}, {}}};
    for (int id = 0; id < 2 * 256; ++id) group.moe->placement[id / 256].push_back(id % 256);
    return resolved(group);
  }

  [[noreturn]] void serve(int rank, int node) const {
    const Mapping outputs = expert_outputs(group_);
    Ffn ffn(group_, rank, {{.socket = cluster_.sockets()[node]}});
    while (true) {
      Batch batch = ffn.receive();
      ffn.respond(batch, {outputs.data(), kBfloat16, {batch.rows(), group_.hidden}});
    }
  }

  Attention warm_attention() {
    Attention attention(group_, 0, {.socket = cluster_.sockets()[0]});
    attention.wait_ready();
    for (int i = 0; i < 20; ++i) exchange(attention);
    return attention;
  }

  Handle dispatch(Attention& attention) {
    return attention.dispatch(tokens_.x(), tokens_.topk_ids(), tokens_.topk_weights());
  }

  Nanos exchange(Attention& attention) {
    const Nanos start = now();
    attention.combine(dispatch(attention), result_.x());
    return now() - start;
  }

  static void print(const std::string& what, std::vector<Nanos> times) {
    std::ranges::sort(times);
    const auto in_ms = [&](size_t index) { return Seconds(times.at(index)).count() * 1e3; };
    fmt::print("| {} | {} | {:.1f} | {:.1f} |\n", what, times.size(), in_ms(times.size() / 2), in_ms(times.size() - 1));
  }

  LocalCluster cluster_;
  const Group group_ = replicated_group();
  workload::Tokens tokens_{group_, group_.max_tokens, 1};
  workload::Tokens result_ = tokens_;
};

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) {
  afdlink::bench::Failover failover(std::vector<std::string>(argv, argv + argc).at(1));
  fmt::print("| From, to | Times | Median, ms | Longest, ms |\n|---|--:|--:|--:|\n");
  failover.kill_a_rank("on its node", 0);
  failover.kill_a_rank("across nodes", 1);
  failover.restart_daemons();
}
