// Writes the Trace Event Format's JSON, with a process for each rank.
#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "afdlink/base/bits.h"
#include "afdlink/daemon/cli/commands.h"
#include "afdlink/proto/exchange_log.h"
#include "afdlink/proto/network.h"
#include "afdlink/proto/query.h"

namespace afdlink::cli {
namespace {

// What one incarnation of an attention rank did.
struct TracedRank {
  std::string group;
  int rank = 0;
  int64_t zero_ns = INT64_MIN;  // When the recording began, on the rank's clock.
  std::vector<uint64_t> words;
};

struct Recorded {
  std::map<uint64_t, TracedRank> ranks;
  uint64_t missed = 0;
  int64_t spans = 0;
  bool full = false;

  void add(const TraceChunk& chunk) {
    check_range("a traced rank", chunk.rank, 0, kMaxAttentionRanks - 1);
    check_range("a node's clock", chunk.read_ns, 0, kForever.count());
    check_range("the start of a recording", chunk.began_ns, 0, chunk.read_ns);
    missed += chunk.missed;
    int64_t zero_ns = INT64_MIN;
    for (std::span<const uint64_t> words = chunk.words; !words.empty();) {
      const LoggedExchange exchange = take_exchange(words);
      check_range("a trace's spans", spans += exchange.spans(), 0, kMaxTraceSpans);
      // An exchange is read after it finishes, and the one that was read soonest sets a GPU's clock best.
      const int64_t elapsed_ns = chunk.read_ns - chunk.began_ns;
      zero_ns = std::max(zero_ns, chunk.gpu_clock ? exchange.times.finished_ns - elapsed_ns : chunk.began_ns);
    }
    if (chunk.words.empty()) return;
    TracedRank& rank = ranks.try_emplace(chunk.incarnation, TracedRank{chunk.group, chunk.rank}).first->second;
    rank.zero_ns = std::max(rank.zero_ns, zero_ns);
    rank.words.insert(rank.words.end(), chunk.words.begin(), chunk.words.end());
  }
};

class Timeline {
 public:
  Timeline(std::ostream& out, const Cluster& cluster) : out_(out), cluster_(cluster) {}

  // Returns how many exchanges it drew.
  uint64_t write(const Recorded& recorded) {
    uint64_t drawn = 0;
    out_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
    for (const auto& [incarnation, rank] : recorded.ranks) {
      for (std::span<const uint64_t> words = rank.words; !words.empty();) {
        const LoggedExchange exchange = take_exchange(words);
        if (exchange.times.started_ns < rank.zero_ns) continue;  // Perfetto drops what lies before zero.
        draw(rank, exchange);
        ++drawn;
      }
    }
    out_ << "\n]}\n";
    return drawn;
  }

 private:
  struct Track {
    size_t process = 0;
    size_t thread = 0;
  };

  void draw(const TracedRank& rank, const LoggedExchange& exchange) {
    const ExchangeTimes& times = exchange.times;
    const auto span = [&](const Track& on, const char* name, int64_t from_ns, int64_t to_ns) {
      event(R"("ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"layer":{},"count":{}}})", name,
            on.process, on.thread, static_cast<double>(from_ns - rank.zero_ns) / 1e3,
            static_cast<double>(to_ns - from_ns) / 1e3, times.layer, times.count);
    };
    const Track own = track(rank, Role::kAttention, rank.rank, exchange.stage);
    span(own, "pack", times.started_ns, times.posted_ns);
    span(own, "wait", times.posted_ns, times.answered_ns);
    span(own, "combine", times.answered_ns, times.finished_ns);

    // No clock is shared, so an FFN rank's spans follow the post, with half of the time in transit on either side.
    for (const int ffn : SetBits(times.ranks)) {
      const PairTimes& pair = exchange.pairs[ffn];
      const Track theirs = track(rank, Role::kFfn, ffn, exchange.stage);
      const std::pair<const char*, int64_t> steps[] = {{"wire", pair.wire_ns / 2},
                                                       {"queue", pair.queue.ns()},
                                                       {"compute", pair.compute.ns()},
                                                       {"wire", pair.wire_ns / 2}};
      for (int64_t from_ns = times.posted_ns; const auto& [name, length_ns] : steps) {
        const int64_t to_ns = std::min(from_ns + length_ns, times.answered_ns);
        if (to_ns > from_ns) span(theirs, name, from_ns, to_ns);
        from_ns = to_ns;
      }
    }
  }

  // An FFN rank has one for each sender and stage, since the spans of a track must not overlap.
  Track track(const TracedRank& sender, Role role, int rank, int stage) {
    const auto [process, new_process] = processes_.try_emplace({sender.group, role, rank}, processes_.size() + 1);
    const size_t pid = process->second;
    if (new_process) {
      event(R"("ph":"M","name":"process_name","pid":{},"args":{{"name":{}}})", pid,
            json_string(describe(sender.group, role, rank)));
    }
    constexpr size_t kFirstThread = 1 << 20;  // A thread with a process's number would be shown as its main one.
    const auto [thread, new_thread] = threads_.try_emplace({pid, sender.rank, stage}, kFirstThread + threads_.size());
    if (new_thread) {
      event(R"("ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}stage {}"}})", pid, thread->second,
            role == Role::kFfn ? rank_name(Role::kAttention, sender.rank) + ", " : "", stage);
    }
    return {pid, thread->second};
  }

  std::string describe(const std::string& group, Role role, int rank) const {
    std::string text = group + ": " + rank_name(role, rank);
    const auto state = std::ranges::find(cluster_.groups, group, &GroupState::name);
    if (state == cluster_.groups.end()) return text;
    for (const Holder& holder : state->holders) {
      if (holder.role == role && holder.rank == rank) text += " on " + holder.node;
    }
    return text;
  }

  template <typename... Values>
  void event(fmt::format_string<Values...> fields, Values&&... values) {
    out_ << std::exchange(separator_, ",\n{") << fmt::format(fields, std::forward<Values>(values)...) << '}';
  }

  std::ostream& out_;
  const Cluster& cluster_;
  const char* separator_ = "\n{";
  std::map<std::tuple<std::string, Role, int>, size_t> processes_;
  std::map<std::tuple<size_t, int, int>, size_t> threads_;
};

}  // namespace

void run_trace(const TraceFlags& flags) {
  const Ciphers ciphers = tls_with_secret(flags.secret_file);
  const Cluster cluster = query_scheduler(flags.scheduler, StatusQuery{}, ciphers);
  const std::vector<Node> nodes = nodes_holding(cluster, [&](const GroupState& group, const Holder& holder) {
    return holder.role == Role::kAttention && (flags.group.empty() || flags.group == group.name);
  });
  if (nodes.empty()) {
    throw Unavailable("no attention rank{} is attached, so there is nothing to trace",
                      flags.group.empty() ? "" : " of group '" + flags.group + "'");
  }
  std::ofstream file(flags.output);
  if (!file) throw Unavailable("cannot write {}: {}", flags.output, errno_text());

  const TraceQuery query{static_cast<int64_t>(flags.seconds * 1e3), kMaxTraceSpans / std::ssize(nodes), flags.group};
  Recorded recorded;
  const std::vector<std::string> failures =
      ask_nodes(nodes, query, ciphers, query.duration_ms * 1ms + 5s, [&](size_t /*node*/, const Message& answer) {
        std::visit(Overloaded{[&](const TraceChunk& chunk) { recorded.add(chunk); },
                              [&](const TraceEnd& end) { recorded.full = recorded.full || end.full; }, kUnexpected},
                   answer);
        return !std::holds_alternative<TraceEnd>(answer);
      });
  const uint64_t exchanges = Timeline(file, cluster).write(recorded);
  file.close();
  if (!file) throw Unavailable("cannot write {}: {}", flags.output, errno_text());

  if (flags.json) {
    fmt::print(R"({{"output":{},"exchanges":{},"missed":{},"full":{}}})"
               "\n",
               json_string(flags.output), exchanges, recorded.missed, recorded.full);
  } else {
    fmt::print("wrote {} exchanges to {}; open it in Perfetto\n", exchanges, flags.output);
    if (recorded.missed != 0) fmt::print("{} more were overwritten before a server read them\n", recorded.missed);
    if (recorded.full) fmt::print("it ends early, at the limit of {} spans; --group records less\n", kMaxTraceSpans);
  }
  (void)std::fflush(stdout);
  for (size_t node = 0; node < nodes.size(); ++node) {
    if (!failures[node].empty())
      throw Unavailable("the trace lacks some or all of node '{}': {}", nodes[node].name, failures[node]);
  }
}

}  // namespace afdlink::cli
