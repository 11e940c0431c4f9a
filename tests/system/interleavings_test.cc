// Runs that go wrong in a protocol which lacks one of the rules in docs/architecture.md, on real processes.
#include <sys/wait.h>

#include "afdlink/proto/query.h"
#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class Interleavings : public OwnClusterTest {
 protected:
  static Group roomy_group() {
    Group group = small_group();
    group.request_bytes = group.reply_bytes = kLarge * sizeof(int32_t);
    return group;
  }

  void await_link_drop() {
    ASSERT_TRUE(eventually([&] { return cluster().query().nodes[0].links.empty(); }));
  }

  ChildProcess& ffn_server() { return cluster().server(static_cast<int>(cluster().sockets().size()) - 1); }

  static constexpr int kLarge = 2 << 20;  // Values; more than a socket's buffers hold.
};
FOR_EACH_TOPOLOGY(Interleavings);

TEST_P(Interleavings, RequestThatANewLinkSendsAgainIsServedOnceAndDoesNotTearTheNext) {
  const Group group = roomy_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const Handle first = send(a, Numbers(kLarge, 1));
  Batch batch = f.receive();
  {
    const Frozen frozen(ffn_server());
    await_link_drop();
  }
  echo(f, batch);
  EXPECT_EQ(first_reply(a, first), Numbers(kLarge, 1));
  const Handle second = send(a, Numbers(kLarge, 2));
  echo_one(f);
  EXPECT_EQ(first_reply(a, second), Numbers(kLarge, 2));
  EXPECT_THAT(f.pending(), IsEmpty());
}

TEST_P(Interleavings, WriteOfADeadServerDoesNotTearTheNextRequest) {
  const Group group = roomy_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a, f);
  const Handle warm_up = send(a, {0});
  echo_one(f);
  a.wait(warm_up);

  std::optional<Frozen> frozen;
  if (GetParam() != "local") frozen.emplace(ffn_server());
  const Handle given_up = send(a, Numbers(kLarge, 1), {.layer = 1});
  ASSERT_TRUE(eventually([&] { return !frozen || query_server(socket(Role::kAttention)).bytes > kLarge; }));
  ASSERT_EQ(cluster().server(0).end(SIGKILL), 128 + SIGKILL);
  a.cancel(given_up);
  const Handle handle = send(a, Numbers(kLarge, 2), {.layer = 2});
  cluster().start_server(0);
  frozen.reset();

  Batch batch = f.receive();
  if (batch.layer() == 1) batch = f.receive();
  echo(f, batch);
  EXPECT_EQ(first_reply(a, handle), Numbers(kLarge, 2));
}

TEST_P(Interleavings, SuccessorsReplyDoesNotLandUnderAReader) {
  const Group group = small_group();
  Attention a = attention(group);
  const Handle handle = send(a, {0});
  const auto answer_with = [&](Ffn& f, int32_t value) {
    Batch batch = f.receive();
    const Numbers reply(1000, value);
    const std::array tensors{tensor_of(reply)};
    f.respond(batch, std::array{RankTensors{0, tensors}});
  };
  Ffn predecessor = ffn(group);
  answer_with(predecessor, 1);
  a.wait(handle, [&](Attention::Replies replies) {
    predecessor.close();
    Ffn successor = ffn(group);
    answer_with(successor, 2);
    const Handle behind_it = send(a, {3}, {.stage = 1});
    echo_one(successor);
    Numbers reply;
    // The sender's node may hear of the loss before it hears of the successor, and then says so once.
    if (throws<PeerLost>([&] { reply = first_reply(a, behind_it); })) reply = first_reply(a, behind_it);
    EXPECT_THAT(reply, ElementsAre(3));
    EXPECT_EQ(numbers_of(replies[0].tensors[0]), Numbers(1000, 1));
  });
}

TEST_P(Interleavings, RankThatThawsAfterItWasReplacedDoesNotReturnItsSuccessorsResult) {
  const Group group = small_group();
  cluster();
  ChildProcess frozen([&] {
    Attention a = attention(group);
    Numbers result;
    const auto read = [&](Attention::Replies replies) {
      (void)::raise(SIGSTOP);
      result = numbers_of(replies[0].tensors[0]);
    };
    const bool fenced = throws<Unavailable>(
        [&] {
          a.wait(send(a, {1}), read);
          if (result != Numbers{1}) ::_exit(2);
          a.wait(send(a, {1}));
        },
        {"has been replaced"});
    ::_exit(fenced ? 0 : 3);
  });
  Ffn f = ffn(group);
  echo_one(f);
  int status = 0;
  ASSERT_EQ(::waitpid(frozen.pid(), &status, WUNTRACED), frozen.pid());

  Attention successor = attention(group);
  const Handle handle = send(successor, {2});
  echo_one(f);
  EXPECT_THAT(first_reply(successor, handle), ElementsAre(2));
  EXPECT_EQ(frozen.end(SIGCONT), 0);
}

TEST_P(Interleavings, LockstepSuccessorUntanglesSendersOnDifferentLayers) {
  const Group group = small_group(2, 2);
  std::array senders{attention(group, 0), attention(group, 1)};
  Ffn steady = ffn(group, 0);
  Ffn doomed = ffn(group, 1);
  wait_ready(senders[0], senders[1], steady, doomed);
  const std::array first{send(senders[0], {0}), send(senders[1], {1})};
  echo_one(steady, {.stage = 0});
  echo_one(doomed, {.stage = 0, .senders = std::array{0}});
  senders[0].wait(first[0]);
  doomed.close();
  EXPECT_ERROR(PeerLost, senders[1].wait(first[1]));
  const Handle ahead = send(senders[0], {0}, {.layer = 1});

  Ffn successor = ffn(group, 1);
  wait_ready(successor);
  for (int batches = 0; batches < 2; ++batches) echo_one(successor, {.stage = 0});
  EXPECT_THAT(first_reply(senders[1], first[1]), ElementsAre(1));
  const Handle caught_up = send(senders[1], {1}, {.layer = 1});
  echo_one(steady, {.stage = 0});
  echo_one(successor, {.stage = 0, .senders = std::array{1}});
  EXPECT_EQ(senders[0].wait(ahead).size() + senders[1].wait(caught_up).size(), 4);
}

TEST_P(Interleavings, RankThatANewcomerTookWhileItsServerWasAwayHasOneHolder) {
  const Group group = small_group();
  Ffn holder = ffn(group);
  ASSERT_EQ(cluster().scheduler().end(SIGKILL), 128 + SIGKILL);
  if (GetParam() == "local") {  // The one server brings both claims, and the holder's counts.
    cluster().start_scheduler();
    EXPECT_ERROR(Unavailable, ffn(group), "held by another process");
    return holder.check();
  }
  std::optional<Frozen> frozen(std::in_place, ffn_server());
  cluster().start_scheduler();
  Ffn newcomer(group, 0, {{socket(Role::kAttention), kLong}});
  frozen.reset();
  EXPECT_ERROR(Unavailable, holder.receive(), "has been replaced");
  newcomer.check();
}

TEST_P(Interleavings, RanksAreNotLostWhileTheirServerTakesFiveSecondsToRestart) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a, f);
  ASSERT_EQ(ffn_server().end(SIGKILL), 128 + SIGKILL);
  const Handle handle = send(a, {1});
  EXPECT_ERROR(Timeout, a.wait(handle, 5s), GetParam() == "local" ? "is down" : "node 'node1'");
  cluster().start_server(static_cast<int>(cluster().sockets().size()) - 1);
  echo_one(f);
  EXPECT_THAT(first_reply(a, handle), ElementsAre(1));
}

TEST_P(Interleavings, FrozenRankIsSuspectAndItsReplicasTakeOverUntilItThaws) {
  Group group = small_group(1, 2);
  group.moe = Moe{.experts = 1, .topk = 1, .placement = {{0}, {0}}};
  cluster();
  ChildProcess other([&] {
    Ffn f = ffn(group, 1);
    while (true) serve_one(f);
  });
  Attention a = attention(group);
  Ffn f = ffn(group, 0);
  wait_ready(a);
  workload::Tokens tokens(group, 8, 1);
  const auto own_rows = [&] {
    const Handle handle = dispatch(a, tokens);
    Batch batch = f.receive();
    answer(f, batch);
    EXPECT_EQ(combine(a, handle), expected_result(a.group(), 0, 0, tokens));
    return batch.rows();
  };
  EXPECT_EQ(own_rows(), 4);
  {
    const Frozen frozen(other);
    const Handle pending = dispatch(a, tokens);
    serve_one(f);
    ASSERT_TRUE(eventually([&] {
      return throws<Timeout>([&] { combine(a, pending, kBrief); }, {"ffn 1", "(suspect)"});
    }));
    EXPECT_EQ(own_rows(), 8);
  }
  EXPECT_TRUE(eventually([&] { return own_rows() == 4; }));
}

TEST_P(Interleavings, RankThatIsKilledAndRestartedAtOnceAttaches) {
  const Group group = small_group();
  cluster();
  std::optional<ChildProcess> predecessor(std::in_place, [&] {
    const Ffn idle = ffn(group);
    ::pause();
  });
  Attention a = attention(group);
  wait_ready(a);
  ASSERT_EQ(::kill(predecessor->pid(), SIGKILL), 0);
  Ffn successor = ffn(group);
  wait_ready(successor);
  EXPECT_EQ(predecessor->exit_status(60s), 128 + SIGKILL);
}

}  // namespace
}  // namespace afdlink::test
