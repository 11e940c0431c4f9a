// Kills, freezes, replaces and cuts off real processes while 3 attention and 3 FFN ranks on 3 nodes exchange and check
// every result. After each round of up to three faults at once, every attention rank must get going again.
//
//   chaos FAULTS SEED [RDMA_DEVICES RDMA_DEVICES NETWORK_INTERFACE]
//
// Over TCP it runs in a network namespace of its own. Over verbs it takes the interface down, so run that in the guest.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <thread>

#include "afdlink/base/memory.h"
#include "afdlink/daemon/cli/local_cluster.h"
#include "faults/exact_model.h"

namespace afdlink::test {
namespace {

constexpr int kRanks = 3;  // Of each role, and nodes too.
constexpr Nanos kHang = 60s;
constexpr Nanos kPastSilence = 1500ms;

struct Score {
  std::array<std::atomic<int64_t>, kRanks> exchanges;
  std::array<std::atomic<int64_t>, 2 * kRanks> attaches;
  std::atomic<int64_t> wrong;
  std::atomic<int64_t> errors;  // Timeout and PeerLost, which callers are meant to see.
  std::atomic<int64_t> fenced;
  std::array<std::array<char, 256>, kRanks> last_error;  // To explain a hang. Its last byte stays zero.
};

Group chaos_group() {
  return {.name = "chaos",
          .attention_ranks = kRanks,
          .ffn_ranks = kRanks,
          .hidden = 1024,
          .max_tokens = 16,
          .stages = 2,
          .dtype = Float::kFloat32,
          .moe = Moe{.experts = 6,
                     .topk = 2,
                     .placement = {{0, 1, 2, 3}, {2, 3, 4, 5}, {4, 5, 0, 1}},
                     .reduce_groups = {{0, 1, 2}}}};
}

// Rank 0 only ever waits again, so an exchange that is lost stops it for good. The others also dispatch again.
void decode(Attention& attention, int rank, Score& score) {
  std::mt19937 random(::getpid());
  std::array<std::optional<ExactRequest>, 2> open;
  for (int stage = 0;; stage = 1 - stage) {
    try {
      if (open[stage]) {
        ++(open[stage]->combine(attention, stage, 200ms) ? score.exchanges[rank] : score.wrong);
        open[stage].reset();
      }
      const ExactRequest request(attention.group(), static_cast<int>(random() % 4096), random);
      request.dispatch(attention, stage);
      open[stage] = request;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout && error.code() != ErrorCode::kPeerLost) throw;
      ++score.errors;
      std::strncpy(score.last_error[rank].data(), error.what(), score.last_error[rank].size() - 1);
      if (!open[stage]) std::this_thread::sleep_for(1ms);  // An expert has no replica left.
      if (rank != 0 && random() % 2 == 0) open[stage].reset();
    }
  }
}

void serve(Ffn& ffn) {
  while (true) {
    Batch batch = ffn.receive({.gather = false});
    answer_exactly(ffn, batch);
  }
}

// Seats 0 to 2 are attention ranks, and 3 to 5 FFN ranks. It returns only if it is fenced.
void run_rank(int seat, const std::string& socket, Score& score) {
  std::optional<Attention> attention;
  std::optional<Ffn> ffn;
  while (!attention && !ffn) {
    try {
      seat < kRanks ? void(attention.emplace(chaos_group(), seat, RankOptions{socket}))
                    : void(ffn.emplace(chaos_group(), seat - kRanks, FfnOptions{{socket}}));
    } catch (const Unavailable&) {  // Its server is down too.
      std::this_thread::sleep_for(10ms);
    }
  }
  ++score.attaches[seat];
  try {
    attention ? decode(*attention, seat, score) : serve(*ffn);
  } catch (const Unavailable& error) {
    if (std::string_view(error.what()).find("has been replaced") == std::string::npos) throw;
    ++score.fenced;
  }
}

void ip(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "/bin/ip");
  if (ChildProcess(arguments, STDERR_FILENO).exit_status(kHang) != 0) throw Unavailable("ip {} failed", arguments[1]);
}

void enter_own_network() {
  const uid_t user = ::geteuid();
  checked(::unshare(user == 0 ? CLONE_NEWNET : CLONE_NEWNET | CLONE_NEWUSER), "make a network namespace");
  if (user != 0) std::ofstream("/proc/self/uid_map") << fmt::format("0 {} 1", user);
  ip({"link", "set", "lo", "up"});
}

class Chaos {
 public:
  Chaos(uint64_t seed, const std::vector<std::string>& verbs)
      : random_(seed),
        cable_(verbs.empty() ? "" : verbs.at(2)),
        cluster_({.executable = AFDLINK_EXECUTABLE,
                  .nodes = kRanks,
                  .transport = verbs.empty() ? "tcp" : "verbs",
                  .interfaces = verbs.empty() ? verbs : std::vector(verbs.begin(), verbs.begin() + 2),
                  .log_level = "error",
                  .server_flags = {"--pollers", "2"}}) {
    for (int seat = 0; seat < 2 * kRanks; ++seat) start_rank(seat);
  }

  void run(int faults) {
    await_progress();
    // A first fault of each kind lasts past the silence, and must be seen to bite.
    for (int kind = 0; kind < kKinds; ++kind) round({kind}, kPastSilence);
    while (faults_ < faults) {
      std::vector<int> kinds(1 + random_() % 3);
      std::ranges::generate(kinds, [&] { return static_cast<int>(random_() % kKinds); });
      round(kinds, random_() % 8 == 0 ? kPastSilence : Nanos(random_() % 100 * 1ms));
    }
    cluster_.check();
  }

  void report(int hangs) const {
    for (const auto& [name, count] : counts_) fmt::print("{:>6} {}\n", count, name);
    fmt::print("{} faults, {} exchanges, {} typed errors, {} ranks fenced, {} wrong results, {} hangs\n", faults_,
               score_.exchanges[0] + score_.exchanges[1] + score_.exchanges[2], score_.errors.load(),
               score_.fenced.load(), score_.wrong.load(), hangs);
  }

  void explain_hang() const {
    for (int rank = 0; rank < kRanks; ++rank) {
      fmt::print("attention {} made {} exchanges; its last error: {}\n", rank, score_.exchanges[rank].load(),
                 score_.last_error[rank].data());
    }
    fmt::print("{}\n", encode(cluster_.query()));
  }

  bool passed() const { return score_.wrong == 0 && score_.errors > 0 && score_.fenced > 0; }

 private:
  using Repair = std::function<void()>;
  static constexpr int kKinds = 8;

  void round(const std::vector<int>& kinds, Nanos length) {
    std::vector<Repair> repairs;
    victims_.clear();
    for (const int kind : kinds) {
      if (Repair repair = inject(kind)) repairs.push_back(std::move(repair));
    }
    std::this_thread::sleep_for(length);
    if (kinds.size() == 1 && length == kPastSilence && (kinds[0] == 3 || kinds[0] == 7)) expect_a_node_down();
    std::ranges::shuffle(repairs, random_);
    for (const Repair& repair : repairs) repair();
    for (auto& [seat, frozen, attaches] : std::exchange(replaced_, {})) {
      await("a successor to attach",
            [&, seat = seat, attaches = attaches] { return score_.attaches[seat] > attaches; });
      ::kill(frozen->pid(), SIGCONT);
      if (frozen->exit_status(kHang) != 0) throw Timeout("a rank that was replaced was not told so");
    }
    await_progress();
  }

  Repair inject(int kind) {
    const int node = static_cast<int>(random_() % kRanks);
    const int seat = static_cast<int>(random_() % (2 * kRanks));
    // No process suffers two faults at once.
    const auto begin = [&](const char* name, const std::string& victim) {
      if (std::ranges::count(victims_, victim) != 0) return false;
      victims_.push_back(victim);
      ++counts_[name];
      ++faults_;
      return true;
    };
    const auto freeze = [](ChildProcess& process) -> Repair {
      checked(::kill(process.pid(), SIGSTOP), "freeze a process");
      return [&process] { ::kill(process.pid(), SIGCONT); };
    };
    const auto kill = [](ChildProcess& process, Repair restart) {
      if (process.end(SIGKILL) != 128 + SIGKILL) throw Unavailable("a process had exited before it was killed");
      return restart;
    };
    const std::string server = fmt::format("server {}", node);
    const std::string rank = fmt::format("rank {}", seat);
    if (kind == 0 && begin("scheduler killed", "scheduler"))
      return kill(cluster_.scheduler(), [this] { cluster_.start_scheduler(); });
    if (kind == 1 && begin("scheduler frozen", "scheduler")) return freeze(cluster_.scheduler());
    if (kind == 2 && begin("servers killed", server))
      return kill(cluster_.server(node), [this, node] { cluster_.start_server(node); });
    if (kind == 3 && begin("servers frozen", server)) return freeze(cluster_.server(node));
    if (kind == 4 && begin("ranks killed", rank)) return kill(*ranks_[seat], [this, seat] { start_rank(seat); });
    if (kind == 5 && begin("ranks frozen", rank)) return freeze(*ranks_[seat]);
    if (kind == 6 && begin("ranks frozen and replaced", rank)) {
      freeze(*ranks_[seat]);
      replaced_.emplace_back(seat, std::move(ranks_[seat]), score_.attaches[seat].load());
      start_rank(seat);
    }
    // A server cannot start on an address that is cut off, and there is one cable to pull.
    if (kind != 7 || std::ranges::count(victims_, "network") != 0 || !begin("nodes cut off", server)) return nullptr;
    victims_.emplace_back("network");
    return cut_off(node);
  }

  Repair cut_off(int node) {
    const auto set = [this, node](bool cut) {
      ip({"route", cut ? "add" : "del", "blackhole", LocalCluster::host(node), "table", "local"});
      if (!cable_.empty()) ip({"link", "set", cable_, cut ? "down" : "up"});
    };
    set(true);
    return [set] { set(false); };
  }

  void start_rank(int seat) {
    const std::string socket = cluster_.sockets()[random_() % kRanks];
    ranks_[seat] = std::make_unique<ChildProcess>([&] { run_rank(seat, socket, score_); });
  }

  void expect_a_node_down() {
    await("the scheduler to miss a node",
          [&] { return std::ranges::count(cluster_.query().nodes, true, &Node::connected) < kRanks; });
  }

  void await(const char* what, const std::function<bool()>& condition) {
    for (const Nanos deadline = now() + kHang; !condition(); std::this_thread::sleep_for(2ms)) {
      if (now() > deadline) throw Timeout("waited in vain for {}, after faults of {}", what, fmt::join(victims_, ", "));
      for (const auto& rank : ranks_) {
        if (const auto status = rank->exit_status()) throw Unavailable("a rank exited with status {}", *status);
      }
    }
  }

  void await_progress() {
    await("every rank to be granted", [&] {
      const Cluster cluster = cluster_.query();
      return !cluster.groups.empty() &&
             std::ranges::count(cluster.groups[0].holders, false, &Holder::suspect) == 2 * kRanks;
    });
    for (const std::atomic<int64_t>& exchanges : score_.exchanges) {
      await("exchanges to resume", [&, target = exchanges + 8] { return exchanges >= target; });
    }
  }

  std::mt19937 random_;
  const std::string cable_;
  Mapping memory_{create_shared_memory("score", sizeof(Score)).get(), 0, sizeof(Score), Access::kWrite};
  Score& score_ = *reinterpret_cast<Score*>(memory_.data());
  LocalCluster cluster_;
  std::array<std::unique_ptr<ChildProcess>, 2 * kRanks> ranks_;
  std::vector<std::tuple<int, std::unique_ptr<ChildProcess>, int64_t>> replaced_;
  std::vector<std::string> victims_;
  std::map<std::string, int> counts_;
  int faults_ = 0;
};

bool run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 2 && arguments.size() != 5)
    throw InvalidArgument("usage: chaos FAULTS SEED [DEVICE DEVICE INTERFACE]");
  if (arguments.size() == 2) enter_own_network();
  Chaos chaos(std::stoull(arguments[1]), {arguments.begin() + 2, arguments.end()});
  try {
    chaos.run(std::stoi(arguments[0]));
  } catch (const Timeout&) {
    chaos.report(1);
    chaos.explain_hang();
    throw;
  }
  chaos.report(0);
  return chaos.passed();
}

}  // namespace
}  // namespace afdlink::test

int main(int argc, char** argv) {
  try {
    return afdlink::test::run({argv + 1, argv + argc}) ? 0 : 1;
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "chaos: %s\n", error.what());
    return 1;
  }
}
