#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "afdlink/base/cpu_claim.h"
#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/process.h"
#include "afdlink/daemon/server/monitor/verdict.h"
#include "afdlink/proto/network.h"
#include "afdlink/proto/query.h"

namespace afdlink::cli {
namespace {

std::string or_none(const std::string& text) { return text.empty() ? "none" : text; }

// "0 on a, 1 vacant"
std::string describe_ranks(const GroupState& group, Role role, int ranks) {
  std::vector<std::string> parts;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto holder =
        std::ranges::find_if(group.holders, [&](const Holder& one) { return one.role == role && one.rank == rank; });
    parts.push_back(holder == group.holders.end()
                        ? fmt::format("{} vacant", rank)
                        : fmt::format("{} on {}{}{}", rank, holder->node, holder->suspect ? " (suspect)" : "",
                                      holder->drain != 0 ? " (drained)" : ""));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

// "a (2 rails), b (tcp)"
std::string describe_links(const Node& node) {
  std::vector<std::string> parts;
  for (const LinkState& link : node.links) {
    std::string& part = parts.emplace_back(link.node);
    if (link.transport != node.transport) part += fmt::format(" ({})", link.transport);
    if (link.rails.size() > 1) part += fmt::format(" ({} rails)", link.rails.size());
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

std::vector<Readings> ask_servers(const Cluster& cluster, const Ciphers& ciphers) {
  const std::vector<Node> nodes = nodes_holding(cluster, [](const GroupState&, const Holder&) { return true; });
  std::vector<Readings> readings(nodes.size());
  const std::vector<std::string> failures =
      ask_nodes(nodes, ReadingsQuery{}, ciphers, 2s, [&](size_t node, const Message& answer) {
        std::visit(Overloaded{[&](const Readings& told) { readings[node] = told; }, kUnexpected}, answer);
        return false;
      });
  for (size_t node = 0; node < nodes.size(); ++node) {
    readings[node].node = nodes[node].name;
    if (!failures[node].empty()) readings[node].trouble = failures[node];
  }
  return readings;
}

// "ffn 0-2,5 for 3.1 s"
std::string describe_waits(const RankReading& reading) {
  std::set<int> awaited;
  int64_t age_ms = 0;
  for (const AwaitedRequest& wait : reading.waits) {
    awaited.insert(wait.awaited.begin(), wait.awaited.end());
    age_ms = std::max(age_ms, wait.age_ms);
  }
  if (awaited.empty()) return "nobody";
  const std::string ranks = "ffn " + format_cpu_list(std::vector(awaited.begin(), awaited.end()));
  return age_ms < 100 ? ranks : fmt::format("{} for {:.1f} s", ranks, static_cast<double>(age_ms) / 1e3);
}

void print_timings(const GroupReadings& group) {
  const auto span = [](int64_t ns) { return ns == 0 ? "-" : format_span(ns); };
  const auto attention_row = [](const auto&... cells) {
    fmt::print("  {:>9} {:>11} {:>8} {:>9} {:>9} {:>9} {:>9} {:>9}  {}\n", cells...);
  };
  fmt::print("\n");
  attention_row("ATTENTION", "EXCHANGES/S", "MB/S", "P50", "P99", "PACK", "COMBINE", "OWN", "WAITS ON");
  for (const auto& [holder, reading] : group.ranks(Role::kAttention)) {
    if (reading == nullptr) continue;
    attention_row(holder->rank, fmt::format("{:.0f}", reading->exchanges_per_s),
                  fmt::format("{:.1f}", reading->bytes_per_s / 1e6), span(reading->p50_ns), span(reading->p99_ns),
                  span(reading->pack_ns), span(reading->combine_ns), span(reading->own.median_ns),
                  describe_waits(*reading));
  }
  const auto ffn_row = [](const auto&... cells) { fmt::print("  {:>9} {:>11} {:>8} {:>9} {:>9}\n", cells...); };
  ffn_row("FFN", "TOKENS/S", "WIRE", "QUEUE", "COMPUTE");
  for (const auto& [holder, reading] : group.ranks(Role::kFfn)) {
    const PairReading seen = group.seen(holder->rank, 1);
    ffn_row(holder->rank, reading == nullptr ? "-" : fmt::format("{:.0f}", reading->tokens_per_s),
            span(seen.wire.median_ns), span(seen.queue.median_ns), span(seen.compute.median_ns));
  }
}

void print_verdict(const Verdict& verdict) {
  fmt::print("\n");
  for (const Straggler& straggler : verdict.stragglers) fmt::print("  verdict: {}\n", straggler.text);
  if (!verdict.stragglers.empty()) return;
  fmt::print("  verdict: {}\n", verdict.measured ? "nobody stands out" : "too few exchanges to tell");
}

void print_json(const Cluster& cluster, const std::vector<Readings>& readings) {
  std::vector<Verdict> verdicts;
  verdicts.reserve(cluster.groups.size());
  for (const GroupState& group : cluster.groups) verdicts.push_back(judge({group, readings}));
  fmt::print("{}\n", encode_status(cluster, readings, verdicts));
}

void print_table(const std::string& address, const Cluster& cluster, const std::vector<Readings>& readings) {
  fmt::print("scheduler {}, CPUs {}\n\n", address, or_none(cluster.scheduler_cpus));
  size_t width = 4;
  for (const Node& node : cluster.nodes) width = std::max(width, node.name.size());
  const auto row = [&](const auto&... cells) {
    fmt::print("{1:<{0}}  {2:<5}  {3:<8}  {4:<9}  {5:<8}  {6}\n", width, cells...);
  };
  row("NODE", "STATE", "PID", "TRANSPORT", "CPUS", "LINKS");
  for (const Node& node : cluster.nodes) {
    row(node.name, node.connected ? "up" : "down", node.pid, node.transport, or_none(node.cpus),
        or_none(describe_links(node)));
  }
  for (const Node& node : cluster.nodes) {
    for (const RailState& rail : node.rails) {
      if (!rail.trouble.empty()) fmt::print("{} on {} {}\n", rail.name, node.name, rail.trouble);
    }
  }
  for (const Readings& node : readings) {
    if (!node.trouble.empty()) fmt::print("timings from {} are missing: {}\n", node.node, node.trouble);
  }
  if (cluster.groups.empty()) fmt::print("\nno ranks are attached\n");
  for (const GroupState& group : cluster.groups) {
    fmt::print("\ngroup {}\n  attention  {}\n  ffn        {}\n", group.name,
               describe_ranks(group, Role::kAttention, group.attention_ranks),
               describe_ranks(group, Role::kFfn, group.ffn_ranks));
    for (const Holder& holder : group.holders) {
      if (!holder.memory.on_gpu()) continue;
      fmt::print("  {} runs on {}, with its blocks in {} memory: {}\n", rank_name(holder.role, holder.rank),
                 holder.memory.device, holder.memory.on_device() ? "device" : "host", holder.memory.reason);
    }
    const GroupReadings timings(group, readings);
    print_timings(timings);
    print_verdict(judge(timings));
  }
}

}  // namespace

void run_status(const StatusFlags& flags) {
  const Ciphers ciphers = tls_with_secret(flags.secret_file);
  const Interruption interruption;
  do {
    try {
      const Cluster cluster = query_scheduler(flags.scheduler, StatusQuery{}, ciphers);
      const std::vector<Readings> readings = ask_servers(cluster, ciphers);
      if (flags.json) {
        print_json(cluster, readings);
      } else {
        if (flags.watch && ::isatty(STDOUT_FILENO) != 0) fmt::print("\033[H\033[2J");
        print_table(flags.scheduler, cluster, readings);
      }
    } catch (const Unavailable& error) {
      if (!flags.watch) throw;
      fmt::print(stderr, "{}\n", error.what());  // It may be restarting.
    }
    (void)std::fflush(stdout);
  } while (flags.watch && !interruption.wait(1s));
}

}  // namespace afdlink::cli
