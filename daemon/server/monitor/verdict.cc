#include "afdlink/daemon/server/monitor/verdict.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "afdlink/daemon/server/monitor/quantile.h"

namespace afdlink {
namespace {

constexpr int kMinSamples = 8;
// A straggler takes this many times its peers' median in three exchanges out of four,
constexpr double kSlowRatio = 1.5;
// and loses at least this much time, and this share of the span that it is part of.
constexpr int64_t kFloorNs = 50'000;
constexpr double kMinShare = 0.2;
// Whoever loses less than this share of what the worst one does is not worth the operator's attention yet.
constexpr double kShareOfWorst = 0.25;
// A link is slow without any peer if it takes this much longer than its bytes would at 1 Gbit/s.
constexpr double kLoneLinkNs = 5e6;
constexpr double kNsPerByte = 8;
constexpr int64_t kStuckMs = 1000;

template <typename Range, typename Value>
auto median_of(const Range& range, const Value& value_of) {
  std::vector<std::decay_t<decltype(value_of(*range.begin()))>> values(range.size());
  std::ranges::transform(range, values.begin(), value_of);
  return quantile(values, 50);
}

Spread median_spread(const std::vector<Spread>& spreads) {
  return {median_of(spreads, [](const Spread& spread) { return spread.low_ns; }),
          median_of(spreads, [](const Spread& spread) { return spread.median_ns; })};
}

struct Contender {
  Straggler who;  // Its text only names it so far.
  Spread time;
  double backlog_ns = 0;  // That this time causes, on top of itself.
  double excused_ns = 0;  // It is slow only beyond this.
  double tokens_per_s = 0;
};

Straggler name_rank(const Holder& holder, const char* cause) {
  return {cause,         holder.role, holder.rank,
          {holder.node}, 0,           rank_name(holder.role, holder.rank) + " on " + holder.node};
}

// Compares each with the median of the others. `whole_ns` is the span that their times are part of.
std::vector<Straggler> outliers(const std::vector<Contender>& contenders, const char* what, int64_t whole_ns) {
  std::vector<Straggler> found;
  for (const Contender& one : contenders) {
    std::vector<const Contender*> peers;
    for (const Contender& other : contenders) {
      if (&other != &one) peers.push_back(&other);
    }
    const auto typical = [&](const auto& value_of) { return static_cast<double>(median_of(peers, value_of)); };
    const double usual = std::max(typical([](const Contender* peer) { return peer->time.median_ns; }), 1.0);
    const auto low = static_cast<double>(one.time.low_ns) - one.excused_ns;
    if (peers.empty() || low < kSlowRatio * usual || low - usual < kFloorNs) continue;
    const auto median = static_cast<double>(one.time.median_ns);
    const double backlog =
        std::max(one.backlog_ns - typical([](const Contender* peer) { return peer->backlog_ns; }), 0.0);
    if (low - usual + backlog < kMinShare * static_cast<double>(whole_ns)) continue;

    Straggler& straggler = found.emplace_back(one.who);
    straggler.excess_ns = static_cast<int64_t>(std::min(median - usual + backlog, 1e18));
    straggler.text += fmt::format(": {} {:.1f}× its peers ({} against {})", what, median / usual,
                                  format_span(one.time.median_ns), format_span(static_cast<int64_t>(usual)));
    const double tokens = typical([](const Contender* peer) { return peer->tokens_per_s; });
    if (one.tokens_per_s > kSlowRatio * tokens) {
      straggler.text += tokens == 0 ? ", and they get no tokens"
                                    : fmt::format(", with {:.1f}× their tokens", one.tokens_per_s / tokens);
    }
  }
  return found;
}

class Judge {
 public:
  explicit Judge(const GroupReadings& group) : group_(group) {
    for (const GroupReadings::Rank& rank : group.ranks(Role::kAttention)) {
      if (rank.reading != nullptr && rank.reading->samples >= kMinSamples) senders_.push_back(rank);
    }
    reply_ns_ = median_of(senders_, [](const auto& rank) { return rank.reading->reply_ns; });
    for (const GroupReadings::Rank& ffn : group.ranks(Role::kFfn)) {
      if (ffn.holder->drain != 0) continue;  // It has no work, and would make the others look slow.
      for (const GroupReadings::Rank& sender : senders_) {
        const auto pair = std::ranges::find(sender.reading->pairs, ffn.holder->rank, &PairReading::ffn);
        if (pair != sender.reading->pairs.end() && pair->samples >= kMinSamples) pairs_.push_back({sender, ffn, *pair});
      }
    }
  }

  Verdict verdict() {
    // While something is stuck, the times are those of the past.
    judge_waits();
    if (found_.empty()) {
      judge_ffn_ranks();
      judge_attention_ranks();
      judge_links();
    }
    std::ranges::stable_sort(found_, std::greater(), &Straggler::excess_ns);
    const double least = found_.empty() ? 0 : kShareOfWorst * static_cast<double>(found_.front().excess_ns);
    std::erase_if(found_, [&](const Straggler& one) { return static_cast<double>(one.excess_ns) < least; });
    return {group_.name(), !senders_.empty(), std::move(found_)};
  }

 private:
  struct Pair {
    GroupReadings::Rank attention;
    GroupReadings::Rank ffn;
    PairReading times;
  };

  void add(const std::vector<Straggler>& more) { found_.insert(found_.end(), more.begin(), more.end()); }

  void judge_ffn_ranks() {
    std::vector<Contender> computes;
    std::vector<Contender> queues;
    for (const auto& [holder, reading] : group_.ranks(Role::kFfn)) {
      // In lockstep all senders but the last wait for that one, so only the shortest queue is the FFN rank's doing.
      std::optional<Spread> queue;
      for (const Pair& pair : pairs_) {
        if (pair.ffn.holder == holder && (!queue || pair.times.queue.median_ns < queue->median_ns))
          queue = pair.times.queue;
      }
      if (!queue) continue;
      const Spread compute = group_.seen(holder->rank, kMinSamples).compute;
      computes.push_back({.who = name_rank(*holder, "compute"),
                          .time = compute,
                          .backlog_ns = static_cast<double>(queue->median_ns),
                          .tokens_per_s = reading != nullptr ? reading->tokens_per_s : 0});
      // In a full pipeline every open request piles up before the slowest rank, however narrowly it is that.
      queues.push_back({.who = name_rank(*holder, "queue"),
                        .time = *queue,
                        .excused_ns = static_cast<double>(compute.median_ns) * group_.most_requests()});
    }
    // A rank that sums for its reduce group waits for the slowest member, and that counts as its queue.
    for (const Contender& fellow : computes) {
      for (Contender& one : queues)
        one.excused_ns = std::max(one.excused_ns, static_cast<double>(fellow.time.median_ns));
    }
    add(outliers(computes, "compute", reply_ns_));
    add(outliers(queues, "queue", reply_ns_));
  }

  void judge_attention_ranks() {
    std::vector<Contender> owns;
    owns.reserve(senders_.size());
    for (const auto& [holder, reading] : senders_) owns.push_back({name_rank(*holder, "own"), reading->own});
    add(outliers(owns, "own time", median_of(senders_, [](const auto& rank) { return rank.reading->round_ns; })));
  }

  void judge_links() {
    using Ends = std::pair<std::string, std::string>;
    std::map<Ends, std::vector<const Pair*>> links;
    for (const Pair& pair : pairs_) {
      if (pair.times.wire.median_ns > 0)
        links[std::minmax(pair.attention.holder->node, pair.ffn.holder->node)].push_back(&pair);
    }
    std::vector<Contender> contenders;
    std::vector<Straggler> lone;
    std::map<std::string, int> links_at;
    for (const auto& [ends, pairs] : links) {
      const Contender& link = contenders.emplace_back(
          Contender{{.cause = "wire",
                     .nodes = {ends.first, ends.second},
                     .text = fmt::format("the link between {} and {}", ends.first, ends.second)},
                    wire_of(pairs)});
      for (const std::string& node : std::set{ends.first, ends.second}) ++links_at[node];
      const double bytes = median_of(pairs, [](const Pair* pair) {
        return pair->attention.reading->bytes_per_s / std::max(pair->attention.reading->exchanges_per_s, 1e-9);
      });
      if (static_cast<double>(link.time.low_ns) < kLoneLinkNs + kNsPerByte * bytes * group_.most_requests() ||
          link.time.median_ns < reply_ns_ / 2)
        continue;
      Straggler& slow = lone.emplace_back(link.who);
      slow.excess_ns = link.time.median_ns;
      slow.text += fmt::format(": wire {}, far more than its bytes need", format_span(link.time.median_ns));
    }
    std::vector<Straggler> slow = outliers(contenders, "wire", reply_ns_);
    if (slow.empty()) slow = lone;
    if (slow.empty()) return judge_rails();

    // Several slow links that are all of one node's point at that node.
    for (const auto& [node, count] : links_at) {
      const auto ends_there = [&node = node](const Straggler& link) {
        return std::ranges::count(link.nodes, node) != 0;
      };
      if (count < 2 || count != std::ssize(slow) || !std::ranges::all_of(slow, ends_there)) continue;
      Straggler worst = *std::ranges::max_element(slow, {}, &Straggler::excess_ns);
      worst.nodes = {node};
      worst.text = fmt::format("all {} links of {}, and most of all {}", count, node, worst.text);
      return add({worst});
    }
    add(slow);
  }

  // One bad NIC among a node's slows only the ranks near it, which its link's median hides.
  void judge_rails() {
    for (const auto end : {&Pair::attention, &Pair::ffn}) {
      std::map<int, std::vector<const Pair*>> ranks;
      for (const Pair& pair : pairs_) {
        if (pair.times.wire.median_ns > 0) ranks[(pair.*end).holder->rank].push_back(&pair);
      }
      std::vector<Contender> contenders;
      contenders.reserve(ranks.size());
      for (const auto& [rank, pairs] : ranks) {
        contenders.push_back({name_rank(*(pairs[0]->*end).holder, "wire"), wire_of(pairs)});
      }
      add(outliers(contenders, "wire", reply_ns_));
    }
  }

  static Spread wire_of(const std::vector<const Pair*>& pairs) {
    std::vector<Spread> wires(pairs.size());
    std::ranges::transform(pairs, wires.begin(), [](const Pair* pair) { return pair->times.wire; });
    return median_spread(wires);
  }

  void judge_waits() {
    std::map<int, int64_t> awaited;  // The longest wait for each FFN rank, in milliseconds.
    std::set<int> stages;
    std::set<uint64_t> tickets;
    for (const auto& [holder, reading] : group_.ranks(Role::kAttention)) {
      if (reading == nullptr) continue;
      for (const AwaitedRequest& wait : reading->waits) {
        // A request that takes no longer than they usually do is not stuck.
        if (wait.age_ms < std::max(kStuckMs, 2 * (reading->p99_ns / 1'000'000))) continue;
        stages.insert(wait.stage);
        tickets.insert(wait.ticket);
        for (const int ffn : wait.awaited) awaited[ffn] = std::max(awaited[ffn], wait.age_ms);
      }
    }

    std::vector<Straggler> idle;  // They look well, and have not taken the request.
    const std::vector<GroupReadings::Rank>& ffns = group_.ranks(Role::kFfn);
    for (const auto& [ffn, age_ms] : awaited) {
      const auto rank = std::ranges::find(ffns, ffn, [](const auto& one) { return one.holder->rank; });
      if (rank == ffns.end()) {
        add({stuck({"stuck", Role::kFfn, ffn, {}, 0, rank_name(Role::kFfn, ffn)}, "is vacant", age_ms)});
      } else if (rank->holder->suspect || rank->reading == nullptr) {
        add({stuck(name_rank(*rank->holder, "stuck"), "is silent, or its server is", age_ms)});
      } else if (std::ranges::any_of(rank->reading->serving, [&](uint64_t one) { return tickets.contains(one); })) {
        add({stuck(name_rank(*rank->holder, "stuck"), "has taken a request and not answered", age_ms)});
      } else {
        idle.push_back(stuck(name_rank(*rank->holder, "stuck"), "has not taken a request", age_ms));
      }
    }
    if (!found_.empty() || idle.empty()) return;

    // When no FFN rank at all takes it, they may be in lockstep with a sender that has none on that stage.
    for (const auto& [holder, reading] : group_.ranks(Role::kAttention)) {
      const auto on_a_stage = [&](const AwaitedRequest& wait) { return stages.contains(wait.stage); };
      if (idle.size() != ffns.size() || reading == nullptr || std::ranges::any_of(reading->waits, on_a_stage)) continue;
      add({stuck(name_rank(*holder, "stuck"), "has sent nothing, which FFN ranks in lockstep would wait for",
                 awaited.begin()->second)});
    }
    if (found_.empty()) add(idle);
  }

  static Straggler stuck(Straggler who, const char* state, int64_t age_ms) {
    who.excess_ns = std::min(age_ms, INT64_MAX / 1'000'000) * 1'000'000;
    who.text += fmt::format(": {}; a request has waited {}", state, format_span(who.excess_ns));
    return who;
  }

  const GroupReadings& group_;
  std::vector<GroupReadings::Rank> senders_;  // That have enough samples,
  std::vector<Pair> pairs_;                   // as these have.
  int64_t reply_ns_ = 0;
  std::vector<Straggler> found_;
};

}  // namespace

GroupReadings::GroupReadings(const GroupState& group, const std::vector<Readings>& nodes) : name_(group.name) {
  for (const Holder& holder : group.holders) {
    Rank& rank = (holder.role == Role::kAttention ? attention_ : ffn_).emplace_back(Rank{&holder});
    const auto node = std::ranges::find(nodes, holder.node, &Readings::node);
    if (node == nodes.end()) continue;
    const auto reading = std::ranges::find(node->ranks, holder.incarnation, &RankReading::incarnation);
    if (reading != node->ranks.end()) rank.reading = &*reading;
  }
  for (std::vector<Rank>* ranks : {&attention_, &ffn_})
    std::ranges::sort(*ranks, {}, [](const Rank& rank) { return rank.holder->rank; });
}

double GroupReadings::most_requests() const {
  double requests = 0;
  for (const Rank& rank : attention_) requests += rank.reading != nullptr ? rank.reading->stages : 0;
  return requests;
}

PairReading GroupReadings::seen(int ffn, int min_samples) const {
  std::vector<Spread> wires;
  std::vector<Spread> queues;
  std::vector<Spread> computes;
  int samples = 0;
  for (const Rank& rank : attention_) {
    if (rank.reading == nullptr) continue;
    const auto pair = std::ranges::find(rank.reading->pairs, ffn, &PairReading::ffn);
    if (pair == rank.reading->pairs.end() || pair->samples < min_samples) continue;
    samples = std::max(samples, pair->samples);
    if (pair->wire.median_ns > 0) wires.push_back(pair->wire);
    queues.push_back(pair->queue);
    computes.push_back(pair->compute);
  }
  return {ffn, samples, median_spread(wires), median_spread(queues), median_spread(computes)};
}

Verdict judge(const GroupReadings& group) { return Judge(group).verdict(); }

std::string format_span(int64_t ns) {
  const auto value = static_cast<double>(ns);
  if (value < 9'950) return fmt::format("{:.1f} µs", value / 1e3);
  if (value < 999'500) return fmt::format("{:.0f} µs", value / 1e3);
  return value < 999'950'000 ? fmt::format("{:.1f} ms", value / 1e6) : fmt::format("{:.1f} s", value / 1e9);
}

}  // namespace afdlink
