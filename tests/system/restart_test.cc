// Ranks and daemons that come and go.
#include "afdlink/proto/query.h"
#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using workload::Tokens;

using RankRestart = ClusterTest;
FOR_EACH_TOPOLOGY(RankRestart);

TEST_P(RankRestart, KilledRankIsReportedOnceAndItsSuccessorServesTheRequest) {
  const Group group = small_group();
  cluster();
  ChildProcess doomed([&] {
    const Ffn idle = ffn(group);
    ::pause();
  });
  Attention a = attention(group);
  wait_ready(a);
  const Handle handle = send(a, {7});
  ASSERT_EQ(doomed.end(SIGKILL), 128 + SIGKILL);
  EXPECT_ERROR(PeerLost, a.wait(handle), "ffn 0");
  EXPECT_ERROR(Timeout, a.wait(handle, kBrief), "ffn 0", "(lost)");

  Ffn successor = ffn(group);
  echo_one(successor);
  EXPECT_THAT(first_reply(a, handle), ElementsAre(7));
}

TEST_P(RankRestart, AnswerOutlivesTheRankThatGaveIt) {
  for (int i = 0; i < 20; ++i) {
    const Group group = small_group();
    Attention a = attention(group);
    const Handle handle = send(a, Numbers(10000, i));
    {
      Ffn f = ffn(group);
      echo_one(f);
    }
    ASSERT_EQ(first_reply(a, handle), Numbers(10000, i));
  }
}

TEST_P(RankRestart, SuccessorDoesNotServeFinishedRequests) {
  const Group group = small_group(1, 2);
  Attention a = attention(group);
  Ffn neighbour = ffn(group, 0);  // Keeps the node's mirror alive.
  Ffn f = ffn(group, 1);
  const Handle finished = send(a, {1});
  echo_one(neighbour);
  echo_one(f);
  a.wait(finished);
  f.close();

  Ffn successor = ffn(group, 1);
  send(a, {2}, {.stage = 1, .layer = 1});
  EXPECT_EQ(successor.receive().layer(), 1);
  EXPECT_ERROR(Timeout, successor.receive({.timeout = kBrief}));
}

TEST_P(RankRestart, ReaderThatJoinsLateGetsItsRows) {
  Group group = small_group(1, 2);
  group.hidden = 8192;  // Rows too long to be sent as part of a gap.
  Attention a = attention(group);
  Ffn early = ffn(group, 0);
  Tokens tokens(group, 3, 1);
  tokens.ids = {0, 1, 6, 7, 2, 3};
  const Handle handle = dispatch(a, tokens);
  serve_one(early);
  Ffn late = ffn(group, 1);
  serve_one(late);
  EXPECT_EQ(combine(a, handle), expected_result(a.group(), 0, 0, tokens));
}

TEST_P(RankRestart, ReplicasTakeOverAndAnExpertWithoutOneIsNamed) {
  Group group = small_group(1, 2);
  group.moe = Moe{.experts = 3, .topk = 2, .placement = {{0, 1}, {0, 1, 2}}};
  Attention a = attention(group);
  Ffn survivor = ffn(group, 0);
  Ffn doomed = ffn(group, 1);
  wait_ready(a);
  Tokens tokens(group, 2, 1);
  tokens.ids = {0, 1, 1, 0};
  const Handle first = dispatch(a, tokens);
  serve_one(survivor);
  doomed.close();
  EXPECT_ERROR(PeerLost, combine(a, first), "ffn 1");

  const Handle second = dispatch(a, tokens);
  serve_one(survivor);
  Group without = a.group();
  without.moe = Moe{.experts = 3, .topk = 2, .placement = {{0, 1}, {2}}};
  EXPECT_EQ(combine(a, second), expected_result(without, 0, 0, tokens));
  tokens.ids[3] = 2;
  EXPECT_ERROR(PeerLost, dispatch(a, tokens), "expert 2", "ffn 1");
}

TEST_P(RankRestart, ReplyToAPredecessorIsNotTakenForOnesOwn) {
  const Group group = small_group();
  Ffn f = ffn(group);
  Attention predecessor = attention(group);
  send(predecessor, {1});
  Batch old = f.receive();
  predecessor.close();

  Attention a = attention(group);
  const Handle handle = send(a, {2});  // The same sequence number.
  echo(f, old);
  EXPECT_ERROR(Timeout, a.wait(handle, kBrief));
  echo_one(f);
  EXPECT_THAT(first_reply(a, handle), ElementsAre(2));
}

using DaemonRestart = OwnClusterTest;
FOR_EACH_TOPOLOGY(DaemonRestart);

TEST_P(DaemonRestart, ExchangesGoOnWithoutTheScheduler) {
  const Group group = small_group(2, 1);
  Attention a = attention(group, 0);
  Ffn f = ffn(group);
  wait_ready(a);
  ASSERT_EQ(cluster().scheduler().end(SIGKILL), 128 + SIGKILL);
  const Handle handle = send(a, {1});
  echo_one(f);
  EXPECT_THAT(first_reply(a, handle), ElementsAre(1));

  cluster().start_scheduler();
  EXPECT_ERROR(Unavailable, attention(group, 0), "held by another process");
  Attention newcomer = attention(group, 1);
  wait_ready(newcomer, f);
  EXPECT_EQ(cluster().query().groups.at(0).holders.size(), 3);
}

TEST_P(DaemonRestart, LossIsReportedWithoutTheScheduler) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a);
  ASSERT_EQ(cluster().scheduler().end(SIGKILL), 128 + SIGKILL);
  const Handle handle = send(a, {1});
  f.close();
  EXPECT_ERROR(PeerLost, a.wait(handle), "ffn 0");
  cluster().start_scheduler();
}

TEST_P(DaemonRestart, DrainOutlivesARestartOfEitherDaemon) {
  Group group = small_group(1, 2);
  group.moe = Moe{.experts = 1, .topk = 1, .placement = {{0}, {0}}};
  Attention a = attention(group);
  const std::array servers{ffn(group, 0), ffn(group, 1)};
  const auto drained_and_cleared = [&] {
    const Cluster state = cluster().query();
    const std::vector<Holder> holders = state.groups.empty() ? std::vector<Holder>() : state.groups[0].holders;
    return holders.size() == 3 && holders[0].cleared == std::vector{holders[2].drain};
  };
  cluster().query(Drain{group.name, 1});
  ASSERT_TRUE(eventually(drained_and_cleared));
  cluster().start_scheduler();
  ASSERT_TRUE(eventually(drained_and_cleared));
  cluster().start_server(static_cast<int>(cluster().sockets().size()) - 1);
  const Ffn proof_that_it_is_back = ffn(small_group());
  EXPECT_TRUE(eventually([&] {
    return std::ranges::any_of(cluster().query().groups,
                               [](const GroupState& one) { return one.holders.back().drain != 0; });
  }));
}

TEST_P(DaemonRestart, PendingExchangeCompletesAfterAServerRestart) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a, f);
  for (int node = 0; node < std::ssize(cluster().sockets()); ++node) {
    ASSERT_EQ(cluster().server(node).end(SIGKILL), 128 + SIGKILL);
    Tokens tokens(group, 8, node);
    const Handle handle = dispatch(a, tokens);
    cluster().start_server(node);
    serve_one(f);
    EXPECT_EQ(combine(a, handle), expected_result(a.group(), 0, 0, tokens));
    EXPECT_THAT(f.pending(), IsEmpty());
  }
}

}  // namespace
}  // namespace afdlink::test
