// Each attention rank has one request open at a time. FFN ranks know nothing of the sweep, and so can run elsewhere: a
// request's layer tells them whether to run the experts.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <set>

#include "afdlink/base/waiting.h"
#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/demo_ranks.h"
#include "afdlink/daemon/cli/workload.h"

namespace afdlink::cli {
namespace {

constexpr int kMaxSizes = 64;
constexpr int kTimedLayer = 0;
constexpr int kCheckedLayer = 1;

struct Step {
  bool routed;
  int tokens;
};

// Shared with the attention ranks, which the command takes through each step together.
struct Sweep {
  // One rank's round trips of one step; past this many, an even sample of them.
  struct Times {
    int64_t count;
    std::array<Nanos, 1 << 15> sample;
  };

  std::atomic<int> phase;  // Two to a step: it is checked, and then timed.
  std::atomic<int> arrivals;
  Bell bell;

  // Says that the rank has done all before `next`, and sleeps until that may start.
  void arrive(int next) {
    ++arrivals;
    while (!bell.sleep(kMaxSleep, [&] { return phase >= next; })) {
    }
  }
};

// ---- The ranks

void time_round_trips(Seconds duration, Sweep::Times& times, const auto& round_trip) {
  std::mt19937_64 random;
  round_trip();  // The caches are cold after the check.
  times.count = 0;
  Nanos last = now();
  const auto end = last + duration;
  do {
    round_trip();
    const Nanos time = now();
    const auto place = times.count < std::ssize(times.sample) ? times.count : random() % (times.count + 1);
    if (place < times.sample.size()) times.sample[place] = time - last;
    last = time;
    ++times.count;
  } while (last < end);
}

class Sender {
 public:
  Sender(Attention& attention, int rank, const Step& step)
      : attention_(attention),
        rank_(rank),
        step_(step),
        tokens_(attention.group(), step.tokens, rank),
        input_(routed_layout(attention.group()), tokens_.values.data(), step.tokens),
        result_(Mapping::anonymous(tokens_.values.size())) {}

  // Each dense reply is copied out, like a combined result.
  void round_trip(int layer) {
    if (step_.routed) {
      const Handle handle = attention_.dispatch(input_.x, tokens_.topk_ids(), tokens_.topk_weights(),
                                                {.layer = layer, .scales = input_.scales});
      return attention_.combine(handle, {result_.data(), kBfloat16, {tokens_.count, tokens_.hidden}});
    }
    const std::array request{Tensor{tokens_.values.data(), kUint8, {tokens_.count, tokens_.hidden}}};
    const size_t bytes = tokens_.count * tokens_.hidden;
    for (const auto& [ffn, reply] : attention_.wait(attention_.send(request, {.layer = layer}))) {
      if (reply.size() != 2) throw Unavailable("ffn {} is not one of `afdlink bench`", ffn);
      for (size_t i = 0; i < reply.size(); ++i) {
        expect_tensor("a reply", reply[i], kUint8, request[0].shape);
        std::memcpy(result_.data() + i * bytes, reply[i].data, bytes);
        if (layer == kCheckedLayer) expect(reply[i].data, std::span(tokens_.values).first(bytes));
      }
    }
  }

  void check() {
    round_trip(kCheckedLayer);
    if (step_.routed)
      expect(result_.data(), workload::expected_result(attention_.group(), rank_, kCheckedLayer, tokens_));
  }

 private:
  void expect(const void* actual, std::span<const std::byte> expected) const {
    if (std::memcmp(actual, expected.data(), expected.size()) == 0) return;
    throw Unavailable("attention {} got a wrong result for {} tokens", rank_, step_.tokens);
  }

  Attention& attention_;
  int rank_;
  Step step_;
  workload::Tokens tokens_;
  workload::Input input_;
  Mapping result_;
};

// Serves until the attention ranks have come and gone. A dense request comes back twice: two bytes for each one.
void serve_sweep(const Group& group, const Seat& seat) try {
  Ffn ffn(group, seat.rank, {{.socket = seat.socket}});
  workload::IdleExperts idle(group, seat.rank);
  std::vector<std::byte> storage;
  std::vector<std::array<Tensor, 2>> echoes(group.attention_ranks);
  std::vector<RankTensors> replies;
  std::vector<int> senders(group.attention_ranks);
  std::iota(senders.begin(), senders.end(), 0);
  // Naming the senders makes their loss an error. Until one has sent, a loss may be that of an earlier run.
  for (ReceiveOptions options;; options.senders = senders) {
    Batch batch = ffn.receive(options);
    if (batch.routed()) {
      ffn.respond(batch,
                  batch.layer() == kCheckedLayer ? workload::run_experts(group, batch, storage) : idle.outputs(batch));
      continue;
    }
    replies.clear();
    for (const auto& [sender, tensors] : batch.tensors()) {
      if (tensors.empty()) throw Unavailable("attention {} is not one of `afdlink bench`", sender);
      replies.push_back({sender, echoes[sender] = {tensors[0], tensors[0]}});
    }
    ffn.respond(batch, replies);
  }
} catch (const PeerLost&) {
}

// ---- The command

void check_flags(const BenchFlags& flags) {
  check_range("the number of sizes in --tokens", std::ssize(flags.tokens), 1, kMaxSizes);
  for (const int tokens : flags.tokens) check_range("a size in --tokens", tokens, 1, kMaxTokens);
  check_range("the number of sockets", std::ssize(flags.sockets), 0, LocalCluster::kMaxNodes);
  if (std::set(flags.sockets.begin(), flags.sockets.end()).size() != flags.sockets.size())
    throw InvalidArgument("--socket names a server twice");
  if (flags.role != "both" && flags.sockets.size() > 1) throw InvalidArgument("--role takes one --socket at most");
  const ClusterFlags defaults;
  const bool describes_cluster = flags.nodes != defaults.nodes || flags.transport != defaults.transport ||
                                 !flags.interfaces.empty() || !flags.hosts.empty() || !flags.namespaces.empty();
  if (describes_cluster && (flags.role != "both" || !flags.sockets.empty())) {
    throw InvalidArgument(
        "--nodes, --transport, --interface, --host and --netns are for a private cluster, and --socket and --role for "
        "a running one");
  }
}

Group bench_group(const BenchFlags& flags, int nodes) {
  check_range("the number of nodes", nodes, 1, LocalCluster::kMaxNodes);
  Group group =
      resolved({.name = flags.group,
                .attention_ranks = flags.attention,
                .ffn_ranks = flags.ffn,
                .hidden = flags.hidden,
                .max_tokens = std::ranges::max(flags.tokens),
                .stages = 1,
                .moe = Moe{.experts = workload::kExperts, .topk = flags.topk, .wire = parse_wire(flags.wire)}});
  if (!flags.reduce) return group;
  std::vector<std::vector<int>>& by_node = group.moe->reduce_groups;
  by_node.resize(nodes);
  for (int rank = 0; rank < flags.ffn; ++rank) by_node[node_of(Role::kFfn, rank, nodes)].push_back(rank);
  std::erase_if(by_node, [](const std::vector<int>& ranks) { return ranks.empty(); });
  return resolved(std::move(group));
}

std::vector<Step> steps_of(const BenchFlags& flags) {
  std::vector<Step> steps;
  for (const bool routed : {false, true}) {
    if (flags.exchange == (routed ? "dense" : "routed")) continue;
    for (const int tokens : flags.tokens) steps.push_back({routed, tokens});
  }
  return steps;
}

nlohmann::ordered_json result_of(const Group& group, const Step& step, std::span<const Sweep::Times> by_rank,
                                 uint64_t link_bytes) {
  std::vector<Nanos> times;
  int64_t count = 0;
  for (const Sweep::Times& own : by_rank) {
    times.insert(times.end(), own.sample.begin(), own.sample.begin() + std::min(own.count, std::ssize(own.sample)));
    count += own.count;
  }
  std::ranges::sort(times);
  const auto at = [&](int percent) { return static_cast<double>(workload::percentile(times, percent).count()) / 1000; };
  const RoutedLayout layout = routed_layout(group);
  return {{"exchange", step.routed ? "routed" : "dense"},
          {"tokens", step.tokens},
          {"round_trips", count},
          {"p50_us", at(50)},
          {"p99_us", at(99)},
          {"request_bytes", step.routed ? layout.request_bytes(step.tokens) : step.tokens * layout.hidden},
          {"result_bytes", layout.reply_bytes(step.tokens) * (step.routed ? 1 : group.ffn_ranks)},
          {"link_bytes", link_bytes / (count + group.attention_ranks)}};  // Each rank's first is not timed.
}

void print_row(const nlohmann::ordered_json& row) {
  const auto whole = [&](const char* key) { return row[key].get<int64_t>(); };
  fmt::print("{:<8}{:>8}{:>13}{:>12.1f}{:>12.1f}{:>15}{:>14}{:>12}\n", row["exchange"].get<std::string>(),
             whole("tokens"), whole("round_trips"), row["p50_us"].get<double>(), row["p99_us"].get<double>(),
             whole("request_bytes"), whole("result_bytes"), whole("link_bytes"));
  (void)std::fflush(stdout);
}

nlohmann::ordered_json run_sweep(const BenchFlags& flags, const Group& group, const std::vector<std::string>& sockets,
                                 RankProcesses& ranks) {
  const std::vector<Step> steps = steps_of(flags);
  const uint64_t bytes = kMapAlignment + flags.attention * sizeof(Sweep::Times);
  const Mapping memory(create_shared_memory("afdlink-bench", bytes).get(), 0, bytes, Access::kWrite);
  Sweep& sweep = *reinterpret_cast<Sweep*>(memory.data());
  const std::span times(reinterpret_cast<Sweep::Times*>(memory.data() + kMapAlignment), flags.attention);

  for (int rank = 0; rank < flags.attention; ++rank) {
    ranks.start([&] {
      Attention attention(group, rank, {sockets[node_of(Role::kAttention, rank, std::ssize(sockets))], kPatience});
      attention.wait_ready();
      for (int phase = 0; const Step& step : steps) {
        Sender sender(attention, rank, step);
        sender.check();
        sweep.arrive(++phase);
        time_round_trips(Seconds(flags.seconds), times[rank], [&] { sender.round_trip(kTimedLayer); });
        sweep.arrive(++phase);
      }
    });
  }

  const auto await_arrivals = [&] {
    ranks.await([&] { return sweep.arrivals == (sweep.phase + 1) * flags.attention; });
    return traffic_of(sockets).bytes;
  };
  const auto release = [&] { ++sweep.phase, sweep.bell.ring(); };
  nlohmann::ordered_json rows = nlohmann::ordered_json::array();
  for (const Step& step : steps) {
    const uint64_t before = await_arrivals();
    if (!flags.json && rows.empty()) {
      fmt::print("\n{:<8}{:>8}{:>13}{:>12}{:>12}{:>15}{:>14}{:>12}\n", "exchange", "tokens", "round trips", "p50 µs",
                 "p99 µs", "request bytes", "result bytes", "link bytes");
    }
    const bool counter = !flags.json && ::isatty(STDERR_FILENO) != 0;  // The step's row takes its place.
    if (counter) fmt::print(stderr, "timing {} of {}", rows.size() + 1, steps.size());
    release();
    const uint64_t after = await_arrivals();
    rows.push_back(result_of(group, step, times, after - std::min(before, after)));  // A server may have restarted.
    if (counter) fmt::print(stderr, "\r\033[K");
    if (!flags.json) print_row(rows.back());
    release();
  }
  return rows;
}

}  // namespace

void run_bench(const BenchFlags& flags) {
  check_flags(flags);
  std::vector<std::string> sockets = flags.sockets;
  if (sockets.empty() && flags.role != "both") sockets = {default_rank_socket()};
  const int nodes = sockets.empty() ? flags.nodes : static_cast<int>(sockets.size());
  const Group group = bench_group(flags, nodes);

  const Interruption interruption;
  std::optional<LocalCluster> cluster;
  if (sockets.empty()) sockets = cluster.emplace(cluster_options(flags)).sockets();
  traffic_of(sockets);  // A rank would wait for a server that is not there.
  if (!flags.json) {
    fmt::print("{} attention and {} FFN ranks {}: {} values per token, top-{} of {} experts, wire {}\n",
               flags.attention, flags.ffn,
               flags.role == "both" ? fmt::format("on {} node{}", nodes, nodes == 1 ? "" : "s")
                                    : "in group '" + group.name + "'",
               flags.hidden, flags.topk, workload::kExperts, flags.wire);
    if (flags.role != "both")
      fmt::print("waiting for the same command with --role {}\n", flags.role == "ffn" ? "attention" : "ffn");
  }

  RankProcesses ranks(interruption, cluster ? &*cluster : nullptr);
  for (int rank = 0; flags.role != "attention" && rank < flags.ffn; ++rank) {
    ranks.start([&] { serve_sweep(group, {rank, sockets[node_of(Role::kFfn, rank, nodes)]}); });
  }
  nlohmann::ordered_json report{{"results", nlohmann::ordered_json::array()}};
  if (flags.role == "ffn") {
    ranks.await_exits();
  } else {
    report["results"] = run_sweep(flags, group, sockets, ranks);
    if (!flags.json) fmt::print("\neach size's first result matches the reference bit for bit\n");
  }
  if (cluster && nodes > 1) report["transport"] = cluster->transport();
  if (flags.json) fmt::print("{}\n", report.dump());
}

}  // namespace afdlink::cli
