// Real daemons on the guest's two cables, which these tests take down and make lossy.
#include <sys/resource.h>
#include <sys/wait.h>

#include <numeric>
#include <thread>

#include "afdlink/base/memory.h"
#include "afdlink/proto/query.h"
#include "afdlink/transport/transport.h"
#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using Names = std::vector<std::string>;

// Its exit status, and all that it printed.
std::pair<int, std::string> shell(const std::string& command) {
  FILE* pipe = ::popen((command + " 2>&1").c_str(), "r");
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  const int status = ::pclose(pipe);
  return {WEXITSTATUS(status), output};
}

// Lasts as long as it lives.
class Fault {
 public:
  Fault(const std::string& cause, std::string cure) : cure_(std::move(cure)) { run(cause); }
  ~Fault() { run(cure_); }

  static Fault down(const std::string& cable) {
    return {"/bin/ip link set " + cable + " down", "/bin/ip link set " + cable + " up"};
  }
  static Fault loss(const std::string& cable, int percent) {
    return {fmt::format("/sbin/tc qdisc add dev {} root netem loss {}%", cable, percent),
            "/sbin/tc qdisc del dev " + cable + " root"};
  }

 private:
  static void run(const std::string& command) { EXPECT_EQ(shell(command), std::pair(0, std::string())); }

  std::string cure_;
};

// Exchanges without a pause, and checks each result. Any error fails the test.
class Load {
 public:
  Load(const Group& group, const LocalCluster& cluster)
      : attention_(group, 0, {cluster.sockets()[0], kLong}),
        ffn_(group, 0, {{cluster.sockets()[1], kLong}}),
        thread_([this] { run(); }) {}
  ~Load() {
    stopping_ = true;
    thread_.join();
  }

  [[nodiscard]] bool goes_on(int exchanges = 4) const {
    return eventually([this, target = exchanges_ + exchanges] {
      std::this_thread::sleep_for(5ms);  // The guest has no core to spare for polling.
      return exchanges_ >= target;
    });
  }

 private:
  void run() {
    for (; !stopping_ && !::testing::Test::HasFailure(); ++exchanges_) {
      Numbers numbers(exchanges_ % 2 == 0 ? 50'000 : 500);  // Striped, and not.
      std::iota(numbers.begin(), numbers.end(), exchanges_.load());
      EXPECT_NO_THROW({
        const Handle handle = send(attention_, numbers);
        echo_one(ffn_);
        EXPECT_TRUE(first_reply(attention_, handle) == numbers);
      });
    }
  }

  Attention attention_;
  Ffn ffn_;
  std::atomic<int> exchanges_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

class Rails : public OwnClusterTest {
 protected:
  static Group roomy_group() {
    Group group = small_group();
    group.request_bytes = group.reply_bytes = 1 << 20;
    return group;
  }

  std::vector<RailTraffic> rails(int node = 0) { return query_server(cluster().sockets()[node]).rails; }

  [[nodiscard]] bool link_becomes(const std::string& transport, const Names& names = {}) {
    return eventually([&] {
      std::this_thread::sleep_for(20ms);
      const std::vector<LinkState> links = cluster().query().nodes.at(0).links;
      return !links.empty() && links[0].transport == transport && (names.empty() || links[0].rails == names);
    });
  }

  // What each rail has carried for the first node during some more exchanges.
  std::array<double, 2> shares(const Load& load) {
    const std::vector<RailTraffic> before = rails();
    EXPECT_TRUE(load.goes_on(20));
    const std::vector<RailTraffic> after = rails();
    const auto bytes = [&](int rail) { return static_cast<double>(after[rail].bytes - before[rail].bytes); };
    return {bytes(0) / (bytes(0) + bytes(1)), bytes(1) / (bytes(0) + bytes(1))};
  }

  std::pair<int, std::string> doctor() {
    return shell(fmt::format("{} doctor --scheduler {}", AFDLINK_EXECUTABLE, cluster().scheduler_address()));
  }

  const Names both_{"rxe0:1", "rxe2:1"};
};
INSTANTIATE_TEST_SUITE_P(On, Rails, ::testing::Values("rails"), [](const auto& test) { return test.param; });

TEST_P(Rails, ShareTheBytesAndCoverForEachOther) {
  const Load load(roomy_group(), cluster());
  ASSERT_TRUE(link_becomes("verbs", both_));
  EXPECT_NEAR(shares(load)[0], 0.5, 0.1);
  {
    const Fault fault = Fault::down("cable0");
    ASSERT_TRUE(link_becomes("verbs", {"rxe2:1"}));
    EXPECT_EQ(shares(load)[1], 1.0);
  }
  ASSERT_TRUE(link_becomes("verbs", both_));
  {
    const Fault fault = Fault::loss("cable2", 100);  // Its ports stay active.
    ASSERT_TRUE(link_becomes("verbs", {"rxe0:1"}));
    EXPECT_EQ(shares(load)[0], 1.0);
  }
  ASSERT_TRUE(link_becomes("verbs", both_));
  EXPECT_NEAR(shares(load)[0], 0.5, 0.1);
}

TEST_P(Rails, LossCostsOnlyTime) {
  const Load load(roomy_group(), cluster());
  ASSERT_TRUE(load.goes_on());
  const std::array faults{Fault::loss("cable0", 2), Fault::loss("cable1", 2), Fault::loss("cable2", 2),
                          Fault::loss("cable3", 2)};
  EXPECT_TRUE(load.goes_on(40));
  EXPECT_THAT(shell("/sbin/tc -s qdisc show | grep -c 'dropped [1-9]'").second, Not("0\n"));
}

TEST_P(Rails, RequestCrossesOnceInFewWorkRequestsAndTheServersMapNoPayload) {
  const Group group{.name = "wide",
                    .attention_ranks = 1,
                    .ffn_ranks = 8,
                    .hidden = 7168,
                    .max_tokens = 128,
                    .stages = 1,
                    .moe = Moe{.experts = 256, .topk = 8, .wire = Wire::kFp8E4m3},
                    .request_bytes = 0,
                    .reply_bytes = 0};
  Attention a = attention(group);
  std::vector<Ffn> servers;
  servers.reserve(group.ffn_ranks);
  for (int rank = 0; rank < group.ffn_ranks; ++rank) servers.push_back(ffn(group, rank));
  a.wait_ready();
  for (Ffn& server : servers) server.wait_ready();
  workload::Tokens tokens(a.group(), 128, 1);
  const auto exchange = [&] {
    const Handle handle = dispatch(a, tokens);
    for (Ffn& server : servers) serve_one(server);
    combine(a, handle);
    return std::array{query_server(cluster().sockets()[0]), query_server(cluster().sockets()[1])};
  };
  const auto before = exchange();  // The first may be sent again as readers join.
  const auto after = exchange();

  EXPECT_EQ(after[0].transfers - before[0].transfers, 1);
  EXPECT_EQ(after[1].transfers - before[1].transfers, 8);
  EXPECT_EQ(after[0].bytes - before[0].bytes, routed_layout(a.group()).request_bytes(128));
  for (const auto& [node, transfers, most_requests] : {std::tuple(0, 1, 4), {1, 8, 2}}) {
    uint64_t bytes = 0;
    for (int rail = 0; rail < 2; ++rail) {
      const auto added = [&, node = node](uint64_t RailTraffic::*counter) {
        return after[node].rails[rail].*counter - before[node].rails[rail].*counter;
      };
      fmt::print("{} transfers took {} work requests and {} doorbells on {}\n", transfers,
                 added(&RailTraffic::work_requests), added(&RailTraffic::doorbells), after[node].rails[rail].name);
      EXPECT_LE(added(&RailTraffic::work_requests), transfers * most_requests);
      EXPECT_EQ(added(&RailTraffic::doorbells), transfers);
      bytes += added(&RailTraffic::bytes);
    }
    EXPECT_EQ(bytes, after[node].bytes - before[node].bytes);
    EXPECT_THAT(
        shell(fmt::format("cat /proc/{}/maps", cluster().server(node).pid())).second,
        AllOf(HasSubstr("afdlink-control"), Not(HasSubstr("afdlink-outbox")), Not(HasSubstr("afdlink-mirror"))));
  }
  EXPECT_THAT(shell(fmt::format("cat /proc/{}/maps", ::getpid())).second,
              AllOf(HasSubstr("afdlink-outbox"), HasSubstr("afdlink-mirror")));
}

TEST_P(Rails, DoctorMeasuresEachRailAndNamesOneThatDropsLargePackets) {
  // Like a switch with a small MTU, it passes only short packets.
  const Fault fault("/sbin/tc qdisc add dev cable2 root tbf rate 1gbit burst 2000 limit 1000000",
                    "/sbin/tc qdisc del dev cable2 root");
  const auto [status, report] = doctor();
  EXPECT_EQ(status, 1);
  EXPECT_THAT(
      report,
      AllOf(
          HasSubstr("rxe3:1 is active"), HasSubstr("prefers GID 1, 192.0.2.1"), HasSubstr("verbs, rail 1"),
          HasSubstr("node0 to node1 on rxe2:1: no RDMA rail reaches the peer: rxe2:1 sent a full-sized packet in vain"),
          Not(HasSubstr("on rxe0:1: ")), Not(HasSubstr("on rxe1:1: "))));
}

// With TCP behind the rails.
class Automatic : public Rails {
 protected:
  Automatic() { options_.transport = "auto"; }
  LocalCluster& cluster() override { return cluster_ ? *cluster_ : cluster_.emplace(options_); }

  LocalClusterOptions options_ = options_for(GetParam());

 private:
  std::optional<LocalCluster> cluster_;
};
INSTANTIATE_TEST_SUITE_P(On, Automatic, ::testing::Values("pollers"), [](const auto& test) { return test.param; });

TEST_P(Automatic, EachPollerHasARailAndTheWritersAreDealtToThem) {
  const Group group = small_group(2, 1);
  std::array senders{attention(group, 0), attention(group, 1)};
  Ffn f = ffn(group);
  ASSERT_TRUE(link_becomes("verbs", both_));
  for (int rank = 0; rank < 2; ++rank) {
    const Handle handle = send(senders[rank], {rank});
    echo_one(f);
    EXPECT_EQ(first_reply(senders[rank], handle), Numbers{rank});
    EXPECT_EQ(rails()[1].bytes > 0, rank == 1);
  }
  EXPECT_GT(rails()[0].bytes, 0);
  EXPECT_EQ(shell(fmt::format("cat /proc/{}/task/*/comm | grep -c poller", cluster().server(0).pid())).second, "2\n");
}

TEST_P(Automatic, RailThatThePeerLacksDoesNotCostTheOther) {
  options_.interfaces[1] = "rxe3";
  const Load load(roomy_group(), cluster());
  ASSERT_TRUE(load.goes_on());
  EXPECT_EQ(cluster().transport(), "verbs");
  EXPECT_EQ(cluster().query().nodes.at(0).links.at(0).rails, Names{"rxe2:1"});
}

TEST_P(Automatic, ServersStartWithTheirPortsDownAndUseVerbsWheneverItWorks) {
  options_.interfaces = {"rxe0", "rxe1"};
  std::optional<Load> load;
  const auto uses = [&](const char* transport) { return link_becomes(transport) && load->goes_on(); };
  {
    const Fault fault = Fault::down("cable0");
    load.emplace(roomy_group(), cluster());
    ASSERT_TRUE(uses("tcp"));
  }
  ASSERT_TRUE(uses("verbs"));
  {
    const Fault fault = Fault::loss("cable0", 100);
    ASSERT_TRUE(uses("tcp"));
  }
  ASSERT_TRUE(uses("verbs"));
}

TEST(Demo, SaysLoudlyWhenItFallsBack) {
  const Fault fault = Fault::loss("cable0", 100);
  const auto [status, output] = shell(AFDLINK_EXECUTABLE " demo --interface rxe0 rxe1 --layers 1 --tokens 2");
  EXPECT_EQ(status, 0);
  EXPECT_THAT(output, AllOf(HasSubstr("FALLING BACK TO TCP for node 'node1'"),
                            HasSubstr("no RDMA rail reaches the peer: rxe"), HasSubstr("transfers over tcp")));
}

TEST(Memlock, TooLowGivesTheBytesNeededAndAllowed) {
  ChildProcess child([] {
    const Transports transports = open_transports({.name = "verbs", .interfaces = {"rxe0"}});
    const rlimit limit{1 << 20, 1 << 20};
    checked(::setrlimit(RLIMIT_MEMLOCK, &limit) | ::setuid(65534), "give up root");
    const Fd memory = create_shared_memory("test", 4 << 20);
    const auto result =
        throws<Unavailable>([&] { transports[0]->add_region(memory.get(), 4 << 20, Region::Use::kTarget); },
                            {"needs 4194304 bytes", "limit is 1048576", "LimitMEMLOCK"});
    if (!result) throw Unavailable("{}", result.message());
  });
  EXPECT_EQ(child.exit_status(60s), 0);
}

}  // namespace
}  // namespace afdlink::test
