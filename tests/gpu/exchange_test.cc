// What the calls of GPU ranks do, eagerly and in graphs.
#include "gpu/fixture.h"

namespace afdlink::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using workload::Tokens;

class Exchange : public GpuTest {};
class MixedExchange : public Exchange {};
FOR_EACH_SETTING(Exchange, settings());
FOR_EACH_SETTING(MixedExchange, settings_beside_cpu_ranks());

TEST_P(Exchange, GraphsGiveNewResultsForNewInputsAndMixWithEagerCalls) {
  const Group group = resolved(small_group());
  GpuAttention a = attention(group);
  Tokens tokens(group, 5, 0);
  const MutableTensor x = a.upload(tokens.x()), ids = a.upload(tokens.topk_ids()),
                      weights = a.upload(tokens.topk_weights());
  // Two layers, captured before there is any peer.
  const auto step = a.device().capture(a.stream(), [&] {
    for (int layer = 0; layer < 2; ++layer)
      a->combine(a.stream(), a->dispatch(a.stream(), x, ids, weights, {.layer = layer}), x);
  });
  const auto peer = start_ffn(group);
  a.wait_ready();

  for (int replay = 0; replay < (GetParam().emulated() ? 100 : 1000) && !HasFailure(); ++replay) {
    tokens = Tokens(group, 5, replay);
    if (replay % 10 == 0) {
      ASSERT_EQ(a.combine(a.dispatch(tokens, 0, 7)), expected_result(group, 0, 7, tokens));
    }
    a.overwrite(x, tokens.x());
    a.overwrite(ids, tokens.topk_ids());
    a.overwrite(weights, tokens.topk_weights());
    step(a.stream());
    for (int layer = 0; layer < 2; ++layer) tokens.values = expected_result(group, 0, layer, tokens);
    ASSERT_EQ(a.download(x), tokens.values);
  }
  a.settle();
}

TEST_P(Exchange, DenseGraphsOnBothSides) {
  const Group group = small_group();
  GpuAttention a = attention(group);
  GpuFfn f = ffn(group);
  const std::array sent{a.zeros(kInt32, {1000}), a.zeros(kUint8, {3, 7})};
  const std::array held{f.zeros(kInt32, {1000}), f.zeros(kUint8, {3, 7})};
  const std::array back{a.zeros(kInt32, {1000})};
  const std::array outputs{gpu::RankOutputs{0, held}};
  const gpu::Destination place{.tensors = outputs, .index = f.zeros(kInt64, {f->index_size()})};
  const auto ask = a.device().capture(a.stream(), [&] {
    a->wait(a.stream(), a->send(a.stream(), std::array<Tensor, 2>{sent[0], sent[1]}),
            std::array{gpu::RankOutputs{0, back}});
    EXPECT_ERROR(InvalidArgument, a->peek(a.stream(), a->last_request(0)), "cannot be captured", "pass out");
  });
  const auto echo = f.device().capture(f.stream(), [&] {
    gpu::Batch batch = f->receive(f.stream(), {}, place);
    const std::array<Tensor, 1> reply{held[0]};
    f->respond(f.stream(), batch, std::array{RankTensors{0, reply}});
    EXPECT_ERROR(InvalidArgument, f->accept(f.stream()), "cannot be captured");
  });
  wait_ready(a, f);
  EXPECT_THAT(f->pending(), IsEmpty());

  for (int32_t replay = 1; replay < 30; ++replay) {
    a.overwrite(sent[0], tensor_of(Numbers(1000, replay)));
    a.overwrite(sent[1], {std::vector<uint8_t>(21, replay).data(), kUint8, {21}});
    echo(f.stream());
    ask(a.stream());
    ASSERT_THAT(a.download<int32_t>(back[0]), Each(replay));
    ASSERT_THAT(f.download<uint8_t>(held[1]), Each(replay));
  }
  a.settle();
  f.settle();
}

TEST_P(MixedExchange, DenseShapesMayChangeAndAreCheckedOnTheDevice) {
  const Group group = small_group();
  GpuAttention a = attention(group);
  Ffn f(group, 0, {options(Role::kFfn)});
  a.wait_ready();
  for (const int count : {4, 0, 6401}) {
    const Numbers numbers(count, count);
    const Handle handle = a.send(numbers);
    echo_one(f);
    EXPECT_ERROR(InvalidArgument, a.wait(handle, count + 1), "out does not suit", "int32");
    EXPECT_EQ(a->peek(a.stream(), handle)[0].tensors[0].shape, Shape{count});
    EXPECT_EQ(a.wait(handle, count), numbers);
    EXPECT_ERROR(InvalidArgument, a.wait(handle, count), "is over");
  }
}

TEST_P(MixedExchange, ManyDenseRepliesAndTensorsInPlace) {
  const Group group = small_group(1, 5);
  GpuAttention a = attention(group);
  std::deque<Ffn> servers;
  for (int rank = 0; rank < 5; ++rank) servers.emplace_back(group, rank, FfnOptions{options(Role::kFfn)});
  a.wait_ready();
  const std::vector<Tensor> like(8, {nullptr, kInt32, {3}});
  std::vector<Tensor> reserved;
  for (const MutableTensor& tensor : a->reserve(like)) {
    a.overwrite(tensor, tensor_of(Numbers(3, std::ssize(reserved))));
    reserved.push_back(tensor);
  }
  std::array<std::array<MutableTensor, 8>, 5> places;
  std::vector<gpu::RankOutputs> out;
  for (auto& own : places) {
    std::ranges::generate(own, [&] { return a.zeros(kInt32, {3}); });
    out.push_back({static_cast<int>(out.size()), own});
  }
  a->wait(a.stream(), a->send(a.stream(), reserved), out);
  for (Ffn& server : servers) echo_one(server);
  a.settle();
  for (const auto& own : places) {
    for (int i = 0; i < 8; ++i) EXPECT_THAT(a.download<int32_t>(own[i]), Each(i));
  }
}

TEST_P(MixedExchange, RequestThatDoesNotSuitTheDestinationStaysOpen) {
  const Group group = resolved(small_group());
  Attention a(group, 0, options(Role::kAttention));
  GpuFfn f = ffn(group);
  f.wait_ready();
  Tokens tokens(group, 5, 0);
  Handle handle = dispatch(a, tokens);
  EXPECT_THAT(f.senders(f.receive({.max_tokens = 4})), IsEmpty());
  EXPECT_ERROR(InvalidArgument, f->check(), "attention 0", "routed, with 5 tokens");
  EXPECT_THAT(f.serve_one({.max_tokens = 5}), ElementsAre(0));
  EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, tokens));

  handle = send(a, {1, 2, 3});
  f.receive();
  EXPECT_ERROR(InvalidArgument, f.settle(), "dense, with int32");
  gpu::Batch batch = f->accept(f.stream());
  f->put_back(batch);
  batch = f->accept(f.stream());
  std::array held{f.zeros(kInt32, {2})};
  const std::array outputs{gpu::RankOutputs{0, held}};
  const gpu::Destination place{.tensors = outputs, .index = f.zeros(kInt64, {f->index_size()})};
  EXPECT_ERROR(InvalidArgument, f->read(f.stream(), batch, place), "a tensor in out");
  held[0] = f.zeros(kInt32, batch.tensors()[0].tensors[0].shape);
  f->read(f.stream(), batch, place);
  EXPECT_THAT(f.download<int32_t>(held[0]), ElementsAre(1, 2, 3));
  const std::array<Tensor, 1> reply{f->reserve(batch, 0, std::array{tensor_of({9})})[0]};
  f.overwrite({const_cast<void*>(reply[0].data)}, tensor_of({9}));
  f->respond(f.stream(), batch, std::array{RankTensors{0, reply}});
  EXPECT_THAT(first_reply(a, handle), ElementsAre(9));
}

TEST_P(Exchange, BadCallsAreRefusedAndTheRankStillWorks) {
  const Group group = resolved(small_group());
  GpuAttention a = attention(group);
  GpuFfn f = ffn(group);
  wait_ready(a, f);
  Tokens too_many(group, 9, 0);
  EXPECT_ERROR(InvalidArgument, a.dispatch(too_many), "9 rows", "is 8");

  Tokens tokens(group, 3, 0);
  Tokens bad = tokens;
  bad.ids[3] = 8;
  bad.ids[5] = -2;
  a.dispatch(bad);
  EXPECT_ERROR(InvalidArgument, a.settle(), "token 1", "id 8");
  EXPECT_THAT(f->pending(), IsEmpty());

  const Handle handle = a.dispatch(tokens);
  EXPECT_ERROR(InvalidArgument, a.dispatch(tokens), "still open");
  EXPECT_ERROR(InvalidArgument, a.wait(handle, 1), "combine, not wait");
  GpuFfn::Received received = f.receive();
  f.answer(received);
  EXPECT_ERROR(InvalidArgument, f.answer(received), "answered already");
  EXPECT_EQ(a.combine(handle), expected_result(group, 0, 0, tokens));
}

TEST_P(Exchange, FailureOfAnFfnRankArrivesWithItsReason) {
  const Group group = small_group();
  GpuAttention a = attention(group);
  GpuFfn f = ffn(group);
  wait_ready(a, f);
  Tokens tokens(group, 3, 0);
  const MutableTensor result = a.start_combine(a.dispatch(tokens));
  GpuFfn::Received received = f.receive();
  f->fail(f.stream(), received.batch, "out of memory");
  EXPECT_TRUE(is_all_nan(a.download(result)));
  EXPECT_ERROR(RemoteError, a->check(), "ffn 0", "out of memory");
}

TEST_P(MixedExchange, LateReplyDoesNotEraseANewerOne) {
  const Group group = resolved(small_group());
  Attention a(group, 0, options(Role::kAttention));
  GpuFfn f = ffn(group);
  Tokens first(group, 8, 1), second(group, 8, 2);
  const Handle given_up = dispatch(a, first);
  GpuFfn::Received old = f.accept();
  a.cancel(given_up);
  const Handle handle = dispatch(a, second);
  f.serve_one();
  f.answer(old);
  EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, second));
}

TEST_P(MixedExchange, CapOnRowsSplitsABatchAndStarvesNobody) {
  const Group group = resolved(small_group(2, 1));
  Attention first(group, 0, options(Role::kAttention)), second(group, 1, options(Role::kAttention));
  GpuFfn f(group, 0, device(), FfnOptions{options(Role::kFfn), 16});
  f.wait_ready();
  EXPECT_EQ(f->shapes({}).rows(), 16);
  Tokens tokens(group, 8, 1);
  Handle one = dispatch(first, tokens);
  const Handle two = dispatch(second, tokens);
  EXPECT_THAT(f.serve_one(), ElementsAre(0));
  combine(first, one);
  one = dispatch(first, tokens);
  ASSERT_TRUE(eventually([&] { return f->pending().size() == 2; }));
  EXPECT_THAT(f.serve_one(), ElementsAre(1));
  EXPECT_THAT(f.serve_one(), ElementsAre(0));
  EXPECT_EQ(combine(first, one), expected_result(group, 0, 0, tokens));
  EXPECT_EQ(combine(second, two), expected_result(group, 1, 0, tokens));
}

TEST_P(MixedExchange, LockstepServesOneLayerAtATime) {
  const Group group = resolved(small_group(2, 1));
  Attention first(group, 0, options(Role::kAttention)), second(group, 1, options(Role::kAttention));
  GpuFfn f = ffn(group);
  f.wait_ready();
  Tokens tokens(group, 4, 1);
  const Handle older = dispatch(second, tokens, 0, 30);
  ASSERT_TRUE(eventually([&] { return f->pending().size() == 1; }));
  f.receive({.timeout = kBrief});
  EXPECT_ERROR(Timeout, f.settle(), "on stage 0 from attention 0");
  const Handle newer = dispatch(first, tokens, 0, 0);
  EXPECT_THAT(f.serve_one(), ElementsAre(1));
  EXPECT_THAT(f.serve_one(), ElementsAre(0));  // Without waiting for the other, which waits for nothing.
  EXPECT_EQ(combine(second, older), expected_result(group, 1, 30, tokens));
  EXPECT_EQ(combine(first, newer), expected_result(group, 0, 0, tokens));
}

TEST_P(MixedExchange, FfnThatNamesItsLayersFallsInWithASenderAtAnother) {
  const Group group = resolved(small_group());
  Attention a(group, 0, options(Role::kAttention));
  GpuFfn f = ffn(group);
  f.wait_ready();
  Tokens tokens(group, 4, 1);
  const Handle handle = dispatch(a, tokens, 0, 0);  // It has restarted, and sends nothing more until this is answered.
  for (const int layer : {1, 2}) {
    for (const int stage : {0, 1}) EXPECT_THAT(f.serve_one({.stage = stage, .layer = layer}), IsEmpty());
  }
  EXPECT_THAT(f.serve_one({.stage = 0, .layer = 0}), ElementsAre(0));
  EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, tokens));
  f.receive({.stage = 1, .layer = 0, .timeout = kBrief});
  EXPECT_ERROR(Timeout, f.settle(), "attention 0");
}

}  // namespace
}  // namespace afdlink::test
