// Which requests go into a batch, and what crosses a link for them.
#include "afdlink/proto/query.h"
#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using workload::Tokens;

using Batching = ClusterTest;
FOR_EACH_TOPOLOGY(Batching);

bool arrived(const Ffn& ffn, size_t requests) {
  return eventually([&] { return ffn.pending().size() == requests; });
}

TEST_P(Batching, OnArrivalServesTheOldestLayerWithAllItsRequests) {
  const Group group = small_group(4, 1);
  std::array senders{attention(group, 0), attention(group, 1), attention(group, 2), attention(group, 3)};
  Ffn f = ffn(group);
  Tokens tokens(group, 1, 1);
  send(senders[2], {1}, {.stage = 1, .layer = 5});
  ASSERT_TRUE(arrived(f, 1));
  send(senders[1], {1}, {.layer = 6});
  ASSERT_TRUE(arrived(f, 2));
  dispatch(senders[3], tokens, 0, 5);
  ASSERT_TRUE(arrived(f, 3));
  send(senders[0], {1}, {.stage = 2, .layer = 5});
  send(senders[2], {1}, {.stage = 0, .layer = 5});
  ASSERT_TRUE(arrived(f, 5));

  EXPECT_THAT(f.receive().requests(), ElementsAre(OpenRequest{0, 2, 5}, OpenRequest{2, 1, 5}));
  EXPECT_THAT(f.receive().requests(), ElementsAre(OpenRequest{1, 0, 6}));
  EXPECT_TRUE(f.receive().routed());
  EXPECT_THAT(f.receive({.timeout = Seconds(0)}).requests(), ElementsAre(OpenRequest{2, 0, 5}));
}

TEST_P(Batching, LingersUntilTheOtherSendersComeOrTheCallTimesOut) {
  const Group group = small_group(2, 1);
  Attention first = attention(group, 0);
  Attention second = attention(group, 1);
  Ffn f(group, 0, {{socket(Role::kFfn), kLong}, std::nullopt, Seconds(3600)});
  wait_ready(f);
  send(first, {1});
  send(second, {2});
  EXPECT_THAT(senders_of(f.receive()), ElementsAre(0, 1));
  send(first, {1}, {.stage = 1});
  ASSERT_TRUE(arrived(f, 3));
  EXPECT_THAT(senders_of(f.receive({.timeout = kBrief})), ElementsAre(0));
}

TEST_P(Batching, LockstepWaitsForEveryLiveSender) {
  const Group group = small_group(3, 1);
  Attention first = attention(group, 0);
  Attention second = attention(group, 1);
  Ffn f = ffn(group);
  send(second, {0}, {.stage = 0});
  send(first, {1}, {.stage = 1});
  ASSERT_TRUE(arrived(f, 2));
  EXPECT_ERROR(Timeout, f.receive({.stage = 1, .timeout = kBrief}), "stage 1 from attention 1");
  send(second, {2}, {.stage = 1});
  EXPECT_THAT(senders_of(f.receive({.stage = 1})), ElementsAre(0, 1));

  EXPECT_ERROR(Timeout, f.receive({.stage = 0, .senders = std::array{1, 2}, .timeout = kBrief}),
               "attention 2 (not attached)");
  EXPECT_THAT(senders_of(f.receive({.stage = 0, .senders = std::array{1}})), ElementsAre(1));
}

TEST_P(Batching, LockstepGoesOnWithoutALostSender) {
  const Group group = small_group(2, 1);
  Attention stays = attention(group, 0);
  Attention leaves = attention(group, 1);
  Ffn f = ffn(group);
  wait_ready(f);
  send(stays, {1});
  leaves.close();
  EXPECT_THAT(senders_of(f.receive({.stage = 0})), ElementsAre(0));
  EXPECT_ERROR(PeerLost, f.receive({.senders = std::array{1}}), "attention 1");
}

TEST_P(Batching, LockstepServesDifferentLayersInTurn) {
  const Group group = small_group(2, 1);
  Attention behind = attention(group, 0);
  Attention ahead = attention(group, 1);
  Ffn f = ffn(group);
  wait_ready(f);
  send(ahead, {1}, {.layer = 8});
  ASSERT_TRUE(arrived(f, 1));
  send(behind, {1}, {.layer = 7});
  // The sender that is served first never comes back, and the other is served all the same.
  EXPECT_EQ(f.receive({.stage = 0}).layer(), 8);
  EXPECT_EQ(f.receive({.stage = 0}).layer(), 7);
}

TEST_P(Batching, RowCapLeavesFurtherSendersForTheNextBatch) {
  const Group group = small_group(3, 1);
  EXPECT_ERROR(InvalidArgument, Ffn(group, 0, {{socket(Role::kFfn)}, 15}), "15", "16 rows");
  std::array senders{attention(group, 0), attention(group, 1), attention(group, 2)};
  Ffn f(group, 0, {{socket(Role::kFfn), kLong}, 16});
  wait_ready(f);
  Tokens tokens(group, 4, 1);
  for (Attention& sender : senders) dispatch(sender, tokens);
  for (const int64_t rows : {16, 8}) {
    Batch batch = f.receive({.stage = 0});
    EXPECT_EQ(batch.rows(), rows);
    answer(f, batch);
  }
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(combine(senders[rank], senders[rank].open_request(0)), expected_result(f.group(), rank, 0, tokens));
  }
}

TEST_P(Batching, BatchThatIsPutBackComesAgain) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  Tokens tokens(group, 4, 1);
  const Handle handle = dispatch(a, tokens);
  Batch batch = f.receive({.gather = false});
  std::vector<float> too_small(size_t{7} * 8);
  EXPECT_ERROR(InvalidArgument, batch.gather({too_small.data(), kFloat32, {7, 8}}, {}), "[8, 8]", "[7, 8]");
  f.put_back(batch);
  serve_one(f);
  EXPECT_EQ(combine(a, handle), expected_result(f.group(), 0, 0, tokens));
}

TEST_P(Batching, TokenCrossesOncePerNodeAndOnlyIfItIsNeededThere) {
  Group group = small_group(1, 3);
  group.hidden = 8192;
  group.moe = Moe{.experts = 3, .topk = 2};
  Attention a = attention(group);
  std::array servers{ffn(group, 0), ffn(group, 1), Ffn(group, 2, {{socket(Role::kAttention), kLong}})};
  wait_ready(a, servers[0], servers[1], servers[2]);
  Tokens tokens(group, 4, 1);
  tokens.ids = {0, 1, 2, -1, 2, -1, 1, 0};
  const auto exchange = [&] {
    const Handle handle = dispatch(a, tokens);
    for (Ffn& server : servers) serve_one(server);
    EXPECT_EQ(combine(a, handle), expected_result(a.group(), 0, 0, tokens));
    return query_server(socket(Role::kAttention));
  };
  const Traffic before = exchange();  // The first may be sent again as readers join.
  const Traffic after = exchange();
  const bool remote = GetParam() != "local";
  EXPECT_EQ(after.transfers - before.transfers, remote ? 1 : 0);
  EXPECT_EQ(after.bytes - before.bytes, remote ? 64 + 2 * 8192 * 4 : 0);
}

}  // namespace
}  // namespace afdlink::test
