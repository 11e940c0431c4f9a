#include <algorithm>
#include <nlohmann/json.hpp>

#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/demo_ranks.h"
#include "afdlink/daemon/cli/local_cluster.h"
#include "afdlink/daemon/cli/workload.h"

namespace afdlink::cli {
namespace {

using nlohmann::ordered_json;

using workload::kExperts;
using workload::kTopk;

constexpr int kStages = 3;
constexpr int kMaxLayers = 10000;

class Progress {
 public:
  Progress(const char* verb, int64_t total, bool quiet) : verb_(verb), total_(total), quiet_(quiet) {}

  void show(int64_t done) {
    // A terminal gets one line that counts up, and a log a line for each quarter.
    const int64_t step = terminal_ ? done : 4 * done / total_;
    if (quiet_ || std::exchange(shown_, step) == step) return;
    fmt::print(stderr, "{}{} {} of {} exchanges{}", terminal_ ? "\r" : "", verb_, done, total_,
               terminal_ && done < total_ ? "" : "\n");
  }

 private:
  const char* verb_;
  int64_t total_;
  bool quiet_;
  bool terminal_ = ::isatty(STDERR_FILENO) != 0;
  int64_t shown_ = 0;
};

ordered_json percentiles_us(const Scoreboard& board, Nanos Scoreboard::Exchange::*end) {
  std::vector<Nanos> times;
  for (const Scoreboard::Exchange& exchange : board.exchanges()) times.push_back(exchange.*end - exchange.started);
  std::ranges::sort(times);
  const auto at = [&](int percent) { return workload::percentile(times, percent) / 1us; };
  return {{"p50", at(50)}, {"p90", at(90)}, {"p99", at(99)}, {"max", at(100)}};
}

ordered_json summarise(const Group& group, const Scoreboard& board, const LocalCluster& cluster) {
  const Traffic traffic = traffic_of(cluster.sockets());
  const Nanos start = std::ranges::min(board.exchanges(), {}, &Scoreboard::Exchange::started).started;
  const Nanos end = std::ranges::max(board.exchanges(), {}, &Scoreboard::Exchange::finished).finished;
  const RoutedLayout layout = routed_layout(group);
  const Scoreboard::Totals& totals = board.totals();
  return {
      {"transport", cluster.transport()},
      {"exchanges", totals.checked.load()},
      {"wrong", totals.wrong.load()},
      {"decode_s", Seconds(end - start).count()},
      {"experts_s_per_rank", Seconds(Nanos(totals.expert_ns.load())).count() / group.ffn_ranks},
      {"dispatch_us", percentiles_us(board, &Scoreboard::Exchange::dispatched)},
      {"round_trip_us", percentiles_us(board, &Scoreboard::Exchange::finished)},
      {"expert_bytes", totals.expert_rows * (layout.value_bytes() + layout.scale_bytes() + layout.plain_row_bytes())},
      {"link_bytes", traffic.bytes},
      {"link_transfers", traffic.transfers}};
}

void print_summary(const ordered_json& summary) {
  const auto number = [&](const char* key) { return summary[key].get<double>(); };
  fmt::print("\n{:<32}{:>9}{:>9}{:>9}{:>9}\n", "latency in µs", "p50", "p90", "p99", "max");
  for (const auto& [label, key] :
       {std::pair("dispatch call", "dispatch_us"), {"round trip, with the experts", "round_trip_us"}}) {
    fmt::print("{:<32}", label);
    for (const ordered_json& time : summary[key]) fmt::print("{:>9}", time.get<int64_t>());
    fmt::print("\n");
  }
  fmt::print("\ndecoded in {:.2f} s, of which each FFN rank spent {:.2f} s in its experts\n", number("decode_s"),
             number("experts_s_per_rank"));
  fmt::print("moved {:.1f} MB to and from the experts; {:.1f} MB crossed between nodes, in {} transfers over {}\n",
             number("expert_bytes") / 1e6, number("link_bytes") / 1e6, number("link_transfers"),
             summary["transport"].get<std::string>());
  fmt::print("{} of {} results match the reference bit for bit\n", number("exchanges") - number("wrong"),
             number("exchanges"));
}

}  // namespace

void run_demo(const DemoFlags& flags) {
  check_range("--layers", flags.layers, 1, kMaxLayers);
  const Group group =
      resolved({.name = "demo",
                .attention_ranks = flags.attention,
                .ffn_ranks = flags.ffn,
                .hidden = flags.hidden,
                .max_tokens = flags.tokens,
                .stages = kStages,
                .moe = Moe{.experts = kExperts, .topk = kTopk, .wire = Wire::kFp8E4m3, .activation = flags.activation},
                .request_bytes = 0,
                .reply_bytes = 0});
  workload::activation_of(group);  // Refuses one that the experts lack.
  const Interruption interruption;
  const Scoreboard board(group, flags.layers);
  LocalCluster cluster(cluster_options(flags));
  if (!flags.json) {
    fmt::print("{} attention and {} FFN ranks on {} node{}: {} layers in {} stages\n", flags.attention, flags.ffn,
               flags.nodes, flags.nodes == 1 ? "" : "s", flags.layers, kStages);
    fmt::print("{} tokens of {}, top-{} of {} experts, fp8 out and bfloat16 back\n", flags.tokens, flags.hidden, kTopk,
               kExperts);
  }

  RankProcesses ranks(interruption, &cluster);
  const auto follow = [&](const char* verb, const std::atomic<int64_t>& done) {
    const int64_t total = std::ssize(board.exchanges());
    Progress progress(verb, total, flags.json);
    ranks.await([&] {
      const int64_t count = done;
      progress.show(count);
      return count == total;
    });
  };
  const auto seat = [&](Role role, int rank) {
    Seat own{rank, cluster.sockets()[node_of(role, rank, flags.nodes)]};
    if (flags.device != "cpu") own.gpu = {flags.device, flags.memory};
    return own;
  };
  for (int rank = 0; rank < flags.ffn; ++rank) {
    ranks.start([&] { serve_experts(group, seat(Role::kFfn, rank), board); });
  }
  for (int rank = 0; rank < flags.attention; ++rank) {
    ranks.start([&] { decode(group, seat(Role::kAttention, rank), board); });
  }
  follow("decoded", board.totals().decoded);
  ranks.clear();
  for (int rank = 0; rank < flags.attention; ++rank) ranks.start([&] { check_results(group, rank, board); });
  follow("checked", board.totals().checked);

  const ordered_json summary = summarise(group, board, cluster);
  if (flags.json) {
    fmt::print("{}\n", summary.dump());
  } else {
    print_summary(summary);
  }
  if (const int64_t wrong = board.totals().wrong) throw Unavailable("{} results differ from the reference", wrong);
}

}  // namespace afdlink::cli
