// The dense exchange, and the life of a request.
#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

using Dense = ClusterTest;
FOR_EACH_TOPOLOGY(Dense);

TEST_P(Dense, CarriesAnyDtypeAndShape) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const std::string text = "0123456789abcdefghijklmnopqrstuvwxyz";
  const std::vector<Tensor> tensors{{text.data(), kUint8, {3}},     {text.data() + 1, kInt64, {}},
                                    {nullptr, kFloat16, {4, 0, 2}}, {text.data(), {17, 4}, {5}},
                                    {text.data(), {5, 128}, {2}},   {text.data(), kUint8, {1, 2, 1, 2, 1, 2, 1, 2}},
                                    {text.data(), kFp8E4m3, {36}},  {text.data() + 2, kBfloat16, {3, 5}}};
  const Handle handle = a.send(tensors, {.layer = -7});
  Batch batch = f.receive();
  EXPECT_FALSE(batch.routed());
  EXPECT_EQ(batch.layer(), -7);
  echo(f, batch);

  const std::span<const Tensor> back = a.wait(handle)[0].tensors;
  ASSERT_EQ(back.size(), 8);
  const auto content = [](const Tensor& tensor) {
    return std::string_view(static_cast<const char*>(tensor.data), byte_size(tensor.dtype, tensor.shape).value_or(0));
  };
  for (size_t i = 0; i < back.size(); ++i) {
    EXPECT_EQ(back[i].dtype, tensors[i].dtype);
    EXPECT_EQ(back[i].shape, tensors[i].shape);
    EXPECT_EQ(content(back[i]), content(tensors[i]));
  }
}

TEST_P(Dense, GoesOnlyToTheRanksNamedAndMayCarryNothing) {
  const Group group = small_group(1, 2);
  Attention a = attention(group);
  Ffn left_out = ffn(group, 0);
  Ffn named = ffn(group, 1);
  wait_ready(a, left_out);
  const Handle handle = a.send({}, {.to = std::array{1}});
  echo_one(named);
  const Attention::Replies replies = a.wait(handle);
  ASSERT_EQ(replies.size(), 1);
  EXPECT_EQ(replies[0].rank, 1);
  EXPECT_THAT(replies[0].tensors, IsEmpty());
  EXPECT_THAT(left_out.pending(), IsEmpty());
  EXPECT_ERROR(InvalidArgument, a.send({}, {.to = std::array{2}}), "`to` is 2");
}

TEST_P(Dense, RoomIsExactAndARefusalLosesNothing) {
  Group group = small_group();
  group.request_bytes = 400;
  group.reply_bytes = 40;
  Attention a = attention(group);
  Ffn f = ffn(group);
  EXPECT_ERROR(InvalidArgument, send(a, Numbers(101)), "404 bytes", "request_bytes is 400");
  EXPECT_ERROR(InvalidArgument, a.send(std::vector<Tensor>(9)), "9 tensors", "8");
  const Handle handle = send(a, Numbers(100));
  Batch batch = f.receive();
  EXPECT_ERROR(InvalidArgument, echo(f, batch), "reply_bytes is 40");
  EXPECT_ERROR(InvalidArgument, f.respond(batch, std::span<const RankTensors>()), "no reply for attention 0");
  const Numbers reply(10, 7);
  const std::array tensors{tensor_of(reply)};
  f.respond(batch, std::array{RankTensors{0, tensors}});
  EXPECT_ERROR(InvalidArgument, f.fail(batch, "twice"), "answered already");
  EXPECT_EQ(first_reply(a, handle), reply);
  EXPECT_ERROR(InvalidArgument, a.wait(handle), "is over");
}

TEST_P(Dense, FillsBlocksInPlace) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const std::array<Tensor, 2> like{{{nullptr, kInt32, {1}}, {nullptr, kInt32, {1}}}};
  const std::span<const MutableTensor> request = a.reserve(like, 2);
  *static_cast<int32_t*>(request[1].data) = 20;
  EXPECT_ERROR(InvalidArgument, a.send(std::array<Tensor, 2>{request[1], request[0]}, {.stage = 2}), "its own place");
  const Handle handle = a.send(std::array<Tensor, 2>{request[0], request[1]}, {.stage = 2});

  Batch batch = f.receive();
  const MutableTensor reply = f.reserve(batch, 0, std::span(like).first(1))[0];
  *static_cast<int32_t*>(reply.data) = numbers_of(batch.tensors()[0].tensors[1])[0] + 1;
  const std::array<Tensor, 1> tensors{reply};
  f.respond(batch, std::array{RankTensors{0, tensors}});
  EXPECT_THAT(first_reply(a, handle), ElementsAre(21));
}

TEST_P(Dense, FailureReachesTheSenderAndFreesTheStage) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const Handle failed = send(a, {1}, {.layer = 4});
  Batch batch = f.receive();
  f.fail(batch, "out of memory" + std::string(1000, '!'));
  EXPECT_ERROR(RemoteError, a.wait(failed), "ffn 0", "layer 4", "out of memory!");
  const Handle next = send(a, {2});
  echo_one(f);
  EXPECT_THAT(first_reply(a, next), ElementsAre(2));
}

TEST_P(Dense, TimeoutNamesThePeerAndLeavesTheRequestOpen) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a);
  send(a, {1}, {.stage = 1});
  EXPECT_ERROR(Timeout, a.wait(a.open_request(1), kBrief), "ffn 0 on node", "stage 1");
  echo_one(f);
  EXPECT_THAT(first_reply(a, a.open_request(1)), ElementsAre(1));
  EXPECT_ERROR(InvalidArgument, a.open_request(1), "no open request");
}

TEST_P(Dense, StageIsFreeAfterATimeoutAndAnOldReplyDoesNotEraseTheNewOne) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const Handle given_up = send(a, {1});
  Batch old = f.receive();
  EXPECT_ERROR(Timeout, a.wait(given_up, kBrief));
  const Handle handle = send(a, {2});
  echo_one(f);

  // Even what it writes in place must not reach the reply block.
  const std::array<Tensor, 1> like{{{nullptr, kInt32, {1}}}};
  const MutableTensor stale = f.reserve(old, 0, like)[0];
  *static_cast<int32_t*>(stale.data) = 99;
  const std::array<Tensor, 1> tensors{stale};
  f.respond(old, std::array{RankTensors{0, tensors}});
  EXPECT_THAT(first_reply(a, handle), ElementsAre(2));
}

TEST_P(Dense, CancelledRequestIsNoLongerPending) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const Handle handle = send(a, {1}, {.stage = 2, .layer = 9});
  ASSERT_TRUE(eventually([&] { return !f.pending().empty(); }));
  EXPECT_THAT(f.pending(), ElementsAre(OpenRequest{0, 2, 9}));
  a.cancel(handle);
  EXPECT_TRUE(eventually([&] { return f.pending().empty(); }));
  a.cancel(handle);
  EXPECT_ERROR(InvalidArgument, a.wait(handle), "cancelled");
}

TEST_P(Dense, ConsumerThatThrowsLeavesTheRepliesToBeTakenAgain) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const Handle handle = send(a, {5});
  echo_one(f);
  EXPECT_ERROR(InvalidArgument, a.wait(handle, [](auto) { throw InvalidArgument("wrong shape"); }));
  EXPECT_ERROR(InvalidArgument, combine(a, handle), "wait, not combine");
  EXPECT_THAT(first_reply(a, handle), ElementsAre(5));
}

}  // namespace
}  // namespace afdlink::test
