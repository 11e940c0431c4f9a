#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/process.h"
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

void print_table(const std::string& address, const Cluster& cluster) {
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
  }
}

}  // namespace

void run_status(const StatusFlags& flags) {
  const Ciphers ciphers = tls_with_secret(flags.secret_file);
  const Interruption interruption;
  do {
    if (flags.watch && !flags.json && ::isatty(STDOUT_FILENO) != 0) fmt::print("\033[H\033[2J");
    try {
      const Cluster cluster = query_scheduler(flags.scheduler, StatusQuery{}, ciphers);
      if (flags.json) {
        fmt::print("{}\n", encode(cluster));
      } else {
        print_table(flags.scheduler, cluster);
      }
    } catch (const Unavailable& error) {
      if (!flags.watch) throw;
      fmt::print(stderr, "{}\n", error.what());  // It may be restarting.
    }
    (void)std::fflush(stdout);
  } while (flags.watch && !interruption.wait(1s));
}

}  // namespace afdlink::cli
