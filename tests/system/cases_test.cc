// Inputs that have broken other transports.
#include <cmath>
#include <numeric>

#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using workload::Tokens;

using Cases = ClusterTest;
FOR_EACH_TOPOLOGY(Cases);

std::vector<float> floats(std::span<const std::byte> bytes) {
  const auto* first = reinterpret_cast<const float*>(bytes.data());
  return {first, first + bytes.size() / sizeof(float)};
}

// Expert e multiplies by e.
void multiply_by_expert(Ffn& ffn, Batch& batch) {
  auto* rows = static_cast<float*>(batch.tokens().data);
  for (size_t local = 0; local < batch.experts().size(); ++local) {
    const int64_t hidden = ffn.group().hidden;
    for (float& value : std::span(rows + batch.offsets()[local] * hidden, batch.counts()[local] * hidden)) {
      value *= static_cast<float>(batch.experts()[local]);
    }
  }
  ffn.respond(batch, batch.tokens());
}

TEST_P(Cases, NoTokensWithNullPointers) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a);
  const Handle handle = a.dispatch({nullptr, kFloat32, {0, 8}}, {nullptr, kInt64, {0, 2}}, {nullptr, kFloat32, {0, 2}});
  Batch batch = f.receive();
  EXPECT_EQ(batch.rows(), 0);
  f.respond(batch, {nullptr, kFloat32, {0, 8}});
  a.combine(handle, {nullptr, kFloat32, {0, 8}});

  Tokens tokens(group, 3, 1);
  const Handle next = dispatch(a, tokens);
  serve_one(f);
  EXPECT_EQ(combine(a, next), expected_result(a.group(), 0, 0, tokens));
}

TEST_P(Cases, RankWithoutRowsGetsAnEmptyBatch) {
  const Group group = small_group(1, 2);
  Attention a = attention(group);
  Ffn busy = ffn(group, 0);
  Ffn idle = ffn(group, 1);
  wait_ready(a);
  Tokens tokens(group, 2, 1);
  tokens.ids = {0, 1, 2, 3};
  const Handle handle = dispatch(a, tokens);
  serve_one(busy);
  Batch empty = idle.receive();
  EXPECT_EQ(empty.rows(), 0);
  EXPECT_THAT(empty.counts(), ElementsAre(0, 0, 0, 0));
  answer(idle, empty);
  EXPECT_EQ(combine(a, handle), expected_result(a.group(), 0, 0, tokens));
}

TEST_P(Cases, MinusOneIsNoExpertWhateverItsWeight) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  Tokens tokens(group, 2, 1);
  tokens.ids = {3, -1, -1, -1};
  tokens.weights = {0.5F, NAN, NAN, INFINITY};
  const Handle handle = dispatch(a, tokens);
  Batch batch = f.receive();
  EXPECT_EQ(batch.rows(), 1);
  multiply_by_expert(f, batch);
  const std::vector<float> result = floats(combine(a, handle));
  for (int i = 0; i < 8; ++i) EXPECT_EQ(result[i], 0.5F * (3 * floats(tokens.values)[i]));
  EXPECT_THAT(std::vector(result.begin() + 8, result.end()), Each(0));
}

TEST_P(Cases, RepeatedIdIsOneRowWithTheWeightsAdded) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  Tokens tokens(group, 1, 1);
  tokens.ids = {5, 5};
  tokens.weights = {0.25F, 0.5F};
  const Handle handle = dispatch(a, tokens);
  Batch batch = f.receive();
  EXPECT_THAT(batch.counts(), ElementsAre(0, 0, 0, 0, 0, 1, 0, 0));
  multiply_by_expert(f, batch);
  const std::vector<float> result = floats(combine(a, handle));
  for (int i = 0; i < 8; ++i) EXPECT_EQ(result[i], 0.75F * (5 * floats(tokens.values)[i]));
}

TEST_P(Cases, IdOutOfRangeIsRefusedAndNothingIsSent) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a, f);
  Tokens tokens(group, 3, 1);
  tokens.ids[5] = 8;
  EXPECT_ERROR(InvalidArgument, dispatch(a, tokens), "token 2", "id 8");
  tokens.ids[5] = -2;
  EXPECT_ERROR(InvalidArgument, dispatch(a, tokens), "token 2", "id -2");
  const std::vector<int64_t> wide{0, 1, 0, 1, 0, (int64_t{1} << 32) + 1};
  EXPECT_ERROR(InvalidArgument, a.dispatch(tokens.x(), {wide.data(), kInt64, {3, 2}}, tokens.topk_weights()),
               "4294967297");
  EXPECT_ERROR(Timeout, f.receive({.timeout = kBrief}));
}

TEST_P(Cases, TooManyRowsAreRefusedAndTheRankStillWorks) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  Tokens too_many(group, 9, 1);
  EXPECT_ERROR(InvalidArgument, dispatch(a, too_many), "9 rows", "max_tokens is 8");
  Tokens tokens(group, 8, 1);
  const Handle handle = dispatch(a, tokens);
  serve_one(f);
  EXPECT_EQ(combine(a, handle), expected_result(a.group(), 0, 0, tokens));
}

TEST_P(Cases, WorstCaseFillsTheCapacityExactly) {
  for (const int topk : {2, 6}) {  // Below and above the 4 local experts.
    Group group = small_group(2, 2);
    group.moe = Moe{.experts = 8, .topk = topk};
    std::array senders{attention(group, 0), attention(group, 1)};
    std::array servers{ffn(group, 0), ffn(group, 1)};
    wait_ready(senders[0], senders[1], servers[0], servers[1]);
    Tokens tokens(group, 8, 1);
    for (size_t i = 0; i < tokens.ids.size(); ++i) tokens.ids[i] = static_cast<int32_t>(i % topk);
    const std::array handles{dispatch(senders[0], tokens), dispatch(senders[1], tokens)};

    Batch full = servers[0].receive({.stage = 0});
    EXPECT_EQ(full.rows(), 8 * 2 * std::min(topk, 4));
    EXPECT_EQ(full.rows(), capacity(servers[0].group(), 0));
    answer(servers[0], full);
    serve_one(servers[1], {.stage = 0});
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_EQ(combine(senders[rank], handles[rank]), expected_result(senders[0].group(), rank, 0, tokens));
    }
  }
}

TEST_P(Cases, SendersOfOneBatchGetTheirOwnRowsBack) {
  const Group group = small_group(2, 1);
  Attention first = attention(group, 0);
  Attention second = attention(group, 1);
  Ffn f = ffn(group);
  wait_ready(f);
  Tokens five(group, 5, 1);
  Tokens two(group, 2, 2);
  const Handle later = dispatch(second, two);
  const Handle earlier = dispatch(first, five);
  Batch batch = f.receive({.stage = 0});
  EXPECT_THAT(senders_of(batch), ElementsAre(0, 1));
  answer(f, batch);
  EXPECT_EQ(combine(first, earlier), expected_result(f.group(), 0, 0, five));
  EXPECT_EQ(combine(second, later), expected_result(f.group(), 1, 0, two));

  const std::array handles{send(first, {1, 2, 3, 4, 5}), send(second, {6, 7})};
  echo_one(f, {.stage = 0});
  EXPECT_THAT(first_reply(first, handles[0]), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_THAT(first_reply(second, handles[1]), ElementsAre(6, 7));
}

TEST_P(Cases, LargerTensorAfterASmallerOneArrivesWhole) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  for (const int64_t rows : {4, 64}) {
    Numbers numbers(rows * 8);
    std::iota(numbers.begin(), numbers.end(), rows * 1000);
    const Handle handle = a.send(std::array{Tensor{numbers.data(), kInt32, {rows, 8}}});
    Batch batch = f.receive();
    EXPECT_EQ(batch.tensors()[0].tensors[0].shape, Shape({rows, 8}));
    echo(f, batch);
    EXPECT_EQ(first_reply(a, handle), numbers);
  }
}

TEST_P(Cases, FastRankCannotOverwriteWhatASlowRankReads) {
  const Group group = small_group(1, 2);
  Attention a = attention(group);
  Ffn fast = ffn(group, 0);
  Ffn slow = ffn(group, 1);
  const Handle first = send(a, {1, 1, 1});
  Batch held = slow.receive();
  echo_one(fast);

  EXPECT_ERROR(InvalidArgument, send(a, {2, 2, 2}, {.layer = 1}), "still open");
  const Handle other_stage = send(a, {3, 3, 3}, {.stage = 1, .layer = 1, .to = std::array{0}});
  echo_one(fast);
  EXPECT_THAT(first_reply(a, other_stage), ElementsAre(3, 3, 3));

  EXPECT_THAT(numbers_of(held.tensors()[0].tensors[0]), ElementsAre(1, 1, 1));
  echo(slow, held);
  EXPECT_EQ(a.wait(first).size(), 2);
}

TEST_P(Cases, DifferentSpecIsRefusedWithBothValues) {
  const Group group = small_group();
  const Attention a = attention(group);
  Group other = group;
  other.max_tokens = 16;
  EXPECT_ERROR(SpecMismatch, ffn(other), "max_tokens is 16 here and 8");
  ffn(group).wait_ready();
}

TEST_P(Cases, SecondHolderOfARankIsRefused) {
  const Group group = small_group();
  const Attention a = attention(group);
  EXPECT_ERROR(Unavailable, Attention(group, 0, {socket(Role::kFfn)}), "attention 0", "held by another process");
  a.check();
}

TEST_P(Cases, TimedOutWaitReadyListsWhoIsMissing) {
  const Group group = small_group(1, 3);
  Attention a = attention(group);
  EXPECT_ERROR(Timeout, a.wait_ready(kBrief), "ffn 0 (not attached), ffn 1 (not attached), ffn 2 (not attached)");
}

}  // namespace
}  // namespace afdlink::test
