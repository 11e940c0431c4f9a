#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/process.h"
#include "afdlink/proto/query.h"

namespace afdlink::cli {
namespace {

void for_each_match(const Cluster& cluster, const Drain& drain, const auto& action) {
  for (const GroupState& group : cluster.groups) {
    for (const Holder& holder : group.holders) {
      if (drain.matches(group.name, holder)) action(group, holder);
    }
  }
}

// Says who has yet to confirm that it waits on none of the ranks. Empty once all have.
std::vector<std::string> outstanding(const Cluster& cluster, const Drain& drain) {
  std::vector<std::string> found;
  for_each_match(cluster, drain, [&](const GroupState& group, const Holder& ffn) {
    if (ffn.drain == 0)
      throw Unavailable("ffn {} of group '{}' was restarted or undrained meanwhile", ffn.rank, group.name);
    for (const Holder& sender : group.holders) {
      if (sender.role != Role::kAttention || std::ranges::count(sender.cleared, ffn.drain) != 0) continue;
      found.push_back(fmt::format("attention {}{} may still wait on ffn {} of group '{}'", sender.rank,
                                  sender.suspect ? " (suspect)" : "", ffn.rank, group.name));
    }
  });
  return found;
}

}  // namespace

void run_drain(const DrainFlags& flags) {
  if (flags.rank && flags.group.empty()) throw InvalidArgument("--rank requires --group");
  if (!flags.rank && flags.node.empty()) throw InvalidArgument("say what to drain: --group with --rank, or --node");
  const Drain drain{flags.group, flags.rank, flags.node, flags.undo};
  const Ciphers ciphers = tls_with_secret(flags.secret_file);
  const Interruption interruption;
  const auto deadline = now() + Seconds(flags.timeout);
  const Cluster accepted = query_scheduler(flags.scheduler, drain, ciphers);
  for (Cluster cluster = accepted; !flags.undo; cluster = query_scheduler(flags.scheduler, StatusQuery{}, ciphers)) {
    const std::vector<std::string> waiting = outstanding(cluster, drain);
    if (waiting.empty()) break;
    if (now() > deadline || interruption.wait(50ms)) {
      throw Timeout("{}. The drain stays in force; --undo lifts it", fmt::join(waiting, "; "));
    }
  }

  nlohmann::json ranks = nlohmann::json::array();
  for_each_match(accepted, drain, [&](const GroupState& group, const Holder& ffn) {
    ranks.push_back({{"group", group.name}, {"rank", ffn.rank}, {"node", ffn.node}, {"drained", !flags.undo}});
    if (flags.json) return;
    fmt::print("ffn {} of group '{}' on node '{}' {}\n", ffn.rank, group.name, ffn.node,
               flags.undo ? "takes work again" : "is drained");
  });
  if (flags.json) fmt::print("{}\n", ranks.dump());
}

}  // namespace afdlink::cli
