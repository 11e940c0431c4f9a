// 64 attention and 32 FFN ranks on 12 local nodes, all in this process.
//
//   scale AFDLINK         checks their results and their shared memory
//   scale AFDLINK time    times their attach, and one pair's round trip with and without the others
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <numeric>
#include <thread>

#include "afdlink/daemon/cli/local_cluster.h"
#include "afdlink/daemon/cli/workload.h"
#include "afdlink/proto/block.h"
#include "afdlink/proto/network.h"
#include "bench/harness.h"

namespace afdlink::bench {
namespace {

constexpr int kAttentionRanks = 64;
constexpr int kFfnRanks = 32;
constexpr int kRanksPerNode = 8;
constexpr int kFirstFfnNode = kAttentionRanks / kRanksPerNode;
constexpr int kNodes = kFirstFfnNode + kFfnRanks / kRanksPerNode;
constexpr Seconds kPatience{120};

Group small_tensors(const std::string& name, int attention_ranks = kAttentionRanks, int ffn_ranks = kFfnRanks) {
  return resolved({.name = name,
                   .attention_ranks = attention_ranks,
                   .ffn_ranks = ffn_ranks,
                   .hidden = 128,
                   .max_tokens = 4,
                   .moe = Moe{.experts = workload::kExperts, .topk = workload::kTopk, .wire = Wire::kFp8E4m3},
                   .request_bytes = 64,
                   .reply_bytes = 64});
}

// The first ranks of a group, which all attach at once. FFN rank 0 may be moved off its usual node.
struct Ranks {
  Ranks(const LocalCluster& cluster, const Group& group, int attention_ranks, int ffn_ranks,
        int node_of_ffn_0 = kFirstFfnNode)
      : attention(attention_ranks), ffn(ffn_ranks) {
    const bool whole = attention_ranks == group.attention_ranks && ffn_ranks == group.ffn_ranks;
    std::vector<std::future<void>> attaching;
    const auto attach = [&](auto& place, int rank, const auto& options) {
      attaching.push_back(std::async(std::launch::async, [&, rank, options] {
        place.emplace(group, rank, options);
        if (whole) place->wait_ready();
      }));
    };
    for (int rank = 0; rank < attention_ranks; ++rank)
      attach(attention[rank], rank, RankOptions{cluster.sockets()[rank / kRanksPerNode], kPatience});
    for (int rank = 0; rank < ffn_ranks; ++rank) {
      const int node = rank == 0 ? node_of_ffn_0 : kFirstFfnNode + rank / kRanksPerNode;
      attach(ffn[rank], rank, FfnOptions{{cluster.sockets()[node], kPatience}, std::nullopt, 0s});
    }
    for (std::future<void>& rank : attaching) rank.get();
  }

  std::vector<std::optional<Attention>> attention;
  std::vector<std::optional<Ffn>> ffn;
};

// ---- The test

void check_results(const Group& group, Ranks& ranks, int layer) {
  const int stage = layer % group.stages;
  std::vector<workload::Tokens> inputs;
  for (int rank = 0; rank < group.attention_ranks; ++rank) {
    workload::Tokens& tokens = inputs.emplace_back(group, 1 + rank % group.max_tokens, layer * kAttentionRanks + rank);
    ranks.attention[rank]->dispatch(tokens.x(), tokens.topk_ids(), tokens.topk_weights(), {stage, layer});
  }
  std::vector<int> everyone(
      group.attention_ranks);  // Named, they are waited for even if a busy machine makes them suspect.
  std::iota(everyone.begin(), everyone.end(), 0);
  std::vector<std::byte> storage;
  for (std::optional<Ffn>& ffn : ranks.ffn) {
    Batch batch = ffn->receive({.stage = stage, .senders = everyone});
    ffn->respond(batch, workload::run_experts(group, batch, storage));
  }
  for (int rank = 0; rank < group.attention_ranks; ++rank) {
    const std::vector<std::byte> expected = workload::expected_result(group, rank, layer, inputs[rank]);
    ranks.attention[rank]->combine(ranks.attention[rank]->open_request(stage), inputs[rank].x());
    if (inputs[rank].values != expected) throw Unavailable("attention {} got a wrong result in layer {}", rank, layer);
  }
}

// A server holds a descriptor of every outbox, mirror and control area on its node.
uint64_t shared_bytes(const ChildProcess& server) {
  std::map<ino_t, uint64_t> sizes;
  for (const auto& fd : std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", server.pid()))) {
    std::error_code closed;
    struct stat status {};
    if (std::filesystem::read_symlink(fd, closed).string().starts_with("/memfd:") &&
        ::stat(fd.path().c_str(), &status) == 0)
      sizes[status.st_ino] = status.st_size;
  }
  return std::accumulate(sizes.begin(), sizes.end(), uint64_t{0},
                         [](uint64_t sum, auto file) { return sum + file.second; });
}

void check(LocalCluster& cluster) {
  const uint64_t without_ranks = shared_bytes(cluster.server(0));
  const Group group = small_tensors("scale");
  Ranks ranks(cluster, group, kAttentionRanks, kFfnRanks);
  for (int layer = 0; layer < 2 * group.stages; ++layer) check_results(group, ranks, layer);

  for (int node = 0; node < kNodes; ++node) {
    // A node's FFN ranks share their mirrors, and so take less than node_bytes allows for. Attention ranks do not.
    const uint64_t expected = node < kFirstFfnNode
                                  ? kRanksPerNode * node_bytes(group, Role::kAttention)
                                  : kRanksPerNode * outbox_layout(group, Role::kFfn).total_bytes() +
                                        kAttentionRanks * mirror_layout(group, Role::kAttention).total_bytes();
    const uint64_t limit = kRanksPerNode * node_bytes(group, node < kFirstFfnNode ? Role::kAttention : Role::kFfn);
    const uint64_t actual = shared_bytes(cluster.server(node)) - without_ranks;
    if (actual != expected || actual > limit)
      throw Unavailable("node {} has {} bytes of shared memory, not {} within {}", node, actual, expected, limit);
    fmt::print("node {} has {} bytes of shared memory\n", node, actual);
  }
  cluster.check();
}

// ---- The benchmark

// The median, in µs. The FFN rank either names its sender or looks at all of them.
double time_pair(Ranks& ranks, bool named) {
  const std::array first{0};
  const std::array<int64_t, 8> payload{};
  const std::array tensors{Tensor{payload.data(), kInt64, {8}}};
  std::future<void> serving = std::async(std::launch::async, [&] {
    move_to_side(1);
    const ReceiveOptions options{.senders = named ? std::optional<std::span<const int>>(first) : std::nullopt};
    for (int layer = 0; layer == 0;) {
      Batch batch = ranks.ffn[0]->receive(options);
      layer = batch.layer();
      ranks.ffn[0]->respond(batch, std::array{RankTensors{0, tensors}});
    }
  });
  Attention& attention = *ranks.attention[0];
  const auto round_trip = [&](int layer) { attention.wait(attention.send(tensors, {.layer = layer, .to = first})); };
  return std::async(std::launch::async,
                    [&] {
                      move_to_side(0);
                      round_trip(0);  // Which waits for the link.
                      const Latency latency = measure_for(0.3s, [&] { round_trip(0); });
                      round_trip(1);
                      return latency.p50_us;
                    })
      .get();
}

// Each server shares a core with its rank of the pair, as in compare.py.
void pin_poller(const ChildProcess& server, int side) {
  cpu_set_t cpus{};
  for (const int cpu : cpus_of_side(side)) CPU_SET(cpu, &cpus);
  for (const auto& task : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", server.pid()))) {
    std::string name;
    if (std::ifstream(task.path() / "comm") >> name && name == "afdlink-poller")
      checked(::sched_setaffinity(std::stoi(task.path().filename()), sizeof cpus, &cpus), "pin a poller");
  }
}

// The control threads go on for a while after ranks come or go, and must be done before anything is timed.
void settle(LocalCluster& cluster) {
  constexpr Nanos kWindow = 200ms;
  const auto busy = [&] {
    Nanos sum{};
    for (int node = 0; node < kNodes; ++node) {
      int64_t running_ns = 0;
      std::ifstream(fmt::format("/proc/{}/schedstat", cluster.server(node).pid())) >> running_ns;
      sum += Nanos(running_ns);
    }
    return sum;
  };
  for (const auto deadline = now() + kPatience; now() < deadline; cluster.check()) {
    const Nanos before = busy();
    cluster.scheduler().exit_status(kWindow);
    if (busy() - before < kWindow / 8) return;
  }
  throw Unavailable("the servers' control threads do not come to rest");
}

// They only wake, as often as ranks' background threads do, which shows what it costs to share two cores with those.
std::vector<std::jthread> idle_threads(int count) {
  std::vector<std::jthread> threads(count);
  for (std::jthread& thread : threads) {
    thread = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) std::this_thread::sleep_for(kTick);
    });
    std::this_thread::sleep_for(kTick / count);
  }
  return threads;
}

void time_all(LocalCluster& cluster) {
  pin_poller(cluster.server(0), 0);
  pin_poller(cluster.server(kFirstFfnNode), 1);
  fmt::print(
      "| One pair, 64 bytes each way | 2 attached, µs | Beside 94 idle threads | All 96 | 96 over 2 | Attach, s |\n");
  fmt::print("|---|--:|--:|--:|--:|--:|\n");
  enum Company : uint8_t { kNone, kThreads, kRanks, kKinds };
  constexpr int kRounds = 7;
  for (const int node : {kFirstFfnNode, 0}) {
    std::array<std::array<std::array<double, kRounds>, kKinds>, 2> times;  // By `named`.
    Seconds attach{};
    for (int turn = 0; turn < kKinds * kRounds; ++turn) {
      const int company = turn % kKinds;
      settle(cluster);
      const Nanos start = now();
      Ranks ranks(cluster, small_tensors(fmt::format("{}-{}", node, turn)), company == kRanks ? kAttentionRanks : 1,
                  company == kRanks ? kFfnRanks : 1, node);
      attach = std::max<Seconds>(attach, now() - start);
      const std::vector<std::jthread> threads = idle_threads(company == kThreads ? kAttentionRanks + kFfnRanks - 2 : 0);
      settle(cluster);
      for (const bool named : {false, true}) times[named][company][turn / kKinds] = time_pair(ranks, named);
    }
    for (const bool named : {false, true}) {
      const auto median = [&](Company company) {
        return std::ranges::sort(times[named][company]), times[named][company][kRounds / 2];
      };
      fmt::print("| {}, {} | {:.2f} | {:.2f} | {:.2f} | {:.2f} | {:.1f} |\n", node == 0 ? "One node" : "Over TCP",
                 named ? "`senders` names it" : "any sender", median(kNone), median(kThreads), median(kRanks),
                 median(kRanks) / median(kNone), attach.count());
    }
    (void)std::fflush(stdout);
  }
}

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) try {
  namespace bench = afdlink::bench;
  if (argc < 2 || argc > 3 || (argc == 3 && std::string_view(argv[2]) != "time"))
    throw afdlink::InvalidArgument("usage: scale AFDLINK [time]");
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {  // The usual soft limit is for one rank, not 96.
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  afdlink::LocalCluster cluster(
      {.executable = argv[1], .nodes = bench::kNodes, .transport = "tcp", .log_level = "error"});
  argc == 3 ? bench::time_all(cluster) : bench::check(cluster);
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "scale: %s\n", error.what());
  return 1;
}
