// Whatever goes wrong, the GPU is released and the caller gets the usual error.
#include "afdlink/client/gpu/pinned.h"
#include "afdlink/proto/block.h"
#include "afdlink/proto/query.h"
#include "gpu/fixture.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using workload::Tokens;

class Faults : public GpuTest {};
class MixedFaults : public Faults {};
FOR_EACH_SETTING(Faults, settings());
FOR_EACH_SETTING(MixedFaults, settings_beside_cpu_ranks());

TEST_P(MixedFaults, TimeoutIsStickyAndTheRequestCanStillBeAnswered) {
  const Group group = resolved(small_group());
  GpuAttention a = attention(group);
  Ffn f(group, 0, {options(Role::kFfn)});
  a.wait_ready();
  Tokens tokens(group, 3, 0);
  const Handle first = a.dispatch(tokens, 0, 4);
  const Handle second = a.dispatch(tokens, 1, 4);
  const std::array results{a.zeros(kFloat32, {3, 8}), a.zeros(kFloat32, {3, 8})};
  a.device().capture(a.stream(), [&] {
    a->combine(a.stream(), first, results[0], kBrief);
    a->combine(a.stream(), second, results[1], Seconds(INFINITY));
  })(a.stream());
  for (const MutableTensor& result : results) EXPECT_TRUE(is_all_nan(a.download(result)));
  EXPECT_ERROR(Timeout, a->check(), "0.05 s", "layer 4 on stage 0", "ffn 0");

  serve_one(f, {.stage = 0});
  serve_one(f, {.stage = 1});
  for (const Handle& handle : {first, second}) EXPECT_EQ(a.combine(handle), expected_result(group, 0, 4, tokens));
}

TEST_P(Faults, PeerKilledUnderAReplayingGraphIsLostAndItsSuccessorServesTheSameGraph) {
  const Group group = resolved(small_group());
  GpuAttention a = attention(group);
  Tokens tokens(group, 5, 0);
  const MutableTensor x = a.upload(tokens.x()), ids = a.upload(tokens.topk_ids()),
                      weights = a.upload(tokens.topk_weights());
  const MutableTensor result = a.zeros(kFloat32, {5, 8});
  const auto step =
      a.device().capture(a.stream(), [&] { a->combine(a.stream(), a->dispatch(a.stream(), x, ids, weights), result); });

  for (int life = 0; life < 3; ++life) {
    const auto peer = start_ffn(group);
    a.wait_ready();
    step(a.stream());
    a.settle();
    ASSERT_EQ(a.download(result), expected_result(group, 0, 0, tokens));
    const Frozen frozen(*peer);
    step(a.stream());
    ASSERT_FALSE(eventually_within(kBrief, [&] { return a.device().is_idle(a.stream()); }));
    peer->end(SIGKILL);
    EXPECT_TRUE(is_all_nan(a.download(result)));
    EXPECT_ERROR(PeerLost, a->check(), "ffn 0", "(lost)");
  }

  // Waiting again waits for the successor, which serves the request that is still open.
  const auto peer = start_ffn(group);
  EXPECT_EQ(patiently([&] { return a.combine(a->last_request(0)); }), expected_result(group, 0, 0, tokens));
}

TEST_P(MixedFaults, ReplicasServeAfterALossAndAnExpertWithoutOneIsNamed) {
  Group group = small_group(1, 2);
  group.moe = Moe{.experts = 3, .topk = 1, .placement = {{0, 1}, {0, 1, 2}}};
  group = resolved(group);
  GpuAttention a = attention(group);
  Ffn survivor(group, 0, {options(Role::kFfn)}), victim(group, 1, {options(Role::kFfn)});
  a.wait_ready();
  Tokens tokens(group, 4, 0);
  tokens.ids = {0, 0, 1, 1};
  a.start_combine(a.dispatch(tokens));
  EXPECT_EQ(victim.receive().rows(), 2);
  victim.close();
  EXPECT_ERROR(PeerLost, a.settle(), "ffn 1");

  const Handle again = a.dispatch(tokens, 1);
  serve_one(survivor, {.stage = 1});
  EXPECT_EQ(a.combine(again), expected_result(group, 0, 0, tokens));
  tokens.ids[2] = 2;
  a.dispatch(tokens, 1);
  EXPECT_ERROR(PeerLost, a.settle(), "expert 2 has no live replica");
}

TEST_P(MixedFaults, DrainWaitsForTheOpenRequestAndNewOnesAvoidTheRank) {
  Group group = small_group(1, 2);
  group.moe = Moe{.experts = 1, .topk = 1, .placement = {{0}, {0}}};
  group = resolved(group);
  GpuAttention a = attention(group);
  Ffn stays(group, 0, {options(Role::kFfn)}), leaves(group, 1, {options(Role::kFfn)});
  a.wait_ready();
  Tokens tokens(group, 4, 0);
  const Handle open = a.dispatch(tokens);
  a.settle();
  const auto cleared = [&] {
    return !query_scheduler(cluster_.scheduler_address()).groups[0].holders[0].cleared.empty();
  };
  query_scheduler(cluster_.scheduler_address(), Drain{.group = group.name, .rank = 1});
  EXPECT_FALSE(eventually_within(Seconds(0.4), cleared));
  serve_one(stays);
  serve_one(leaves);
  a.combine(open);
  ASSERT_TRUE(eventually(cleared));

  const Handle handle = a.dispatch(tokens);
  serve_one(stays);
  EXPECT_EQ(a.combine(handle), expected_result(group, 0, 0, tokens));
  EXPECT_THAT(leaves.pending(), IsEmpty());
}

TEST_P(Faults, ServerRestartLosesNothing) {
  const Group group = resolved(small_group());
  GpuAttention a = attention(group);
  const auto peer = start_ffn(group);
  a.wait_ready();
  Tokens warm_up(group, 1, 0);
  a.combine(a.dispatch(warm_up));  // Only a rank that has finished attaching outlives its server.
  for (int node = 0; node < GetParam().nodes; ++node) {
    Tokens tokens(group, 5, node);
    ASSERT_EQ(cluster_.server(node).end(SIGKILL), 128 + SIGKILL);
    const Handle handle = a.dispatch(tokens);
    if (GetParam().nodes > 1 && node == 0) {
      EXPECT_ERROR(Timeout, a.combine(handle, Seconds(0.2)), "ffn 0", "is down");
    }
    const MutableTensor result = a.start_combine(handle);
    cluster_.start_server(node);
    bool first = true;
    EXPECT_EQ(
        patiently([&] { return std::exchange(first, false) ? (a.settle(), a.download(result)) : a.combine(handle); }),
        expected_result(group, 0, 0, tokens));
  }
}

TEST_P(MixedFaults, FfnThatWaitsBeforeItHasAnySenderGetsTheFirst) {
  const Group group = resolved(small_group());
  GpuFfn f = ffn(group);
  GpuFfn::Received received = f.receive({.layer = 0, .timeout = Seconds(INFINITY)});
  Attention a(group, 0, options(Role::kAttention));
  Tokens tokens(group, 5, 0);
  const Handle handle = dispatch(a, tokens);
  // Its batches may be empty while it makes way for the mapping, and that is no error.
  while (f.answer(received).empty()) received = f.receive({.layer = 0});
  EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, tokens));
}

TEST_P(MixedFaults, LostSenderIsNotWaitedFor) {
  const Group group = resolved(small_group(2, 1));
  Attention stays(group, 0, options(Role::kAttention)), leaves(group, 1, options(Role::kAttention));
  GpuFfn f = ffn(group);
  f.wait_ready();
  Tokens tokens(group, 5, 0);
  const Handle handle = dispatch(stays, tokens);
  GpuFfn::Received received = f.receive();
  leaves.close();
  EXPECT_THAT(f.answer(received), ElementsAre(0));
  EXPECT_EQ(combine(stays, handle), expected_result(group, 0, 0, tokens));

  const std::array gone{1};
  EXPECT_THAT(f.senders(f.receive({.senders = gone})), IsEmpty());
  EXPECT_ERROR(PeerLost, f->check(), "attention 1");
}

TEST_P(MixedFaults, TornRequestIsDroppedAndHarmsNoOther) {
  const Group group = resolved(small_group(2, 1));
  Attention torn(group, 0, options(Role::kFfn)), whole(group, 1, options(Role::kAttention));
  GpuFfn f = ffn(group);
  f.wait_ready();
  Tokens tokens(group, 5, 0);
  auto* routes = static_cast<Route*>(torn.reserve(std::array{tensor_of({0})})[0].data);  // The start of its block.
  for (const Route bad : {Route{0, 8}, Route{0, 3}}) {  // An expert that it lacks, and one twice.
    const Handle given_up = dispatch(torn, tokens);
    routes[4] = routes[5] = bad;
    const Handle handle = dispatch(whole, tokens);
    EXPECT_THAT(f.serve_one(), ElementsAre(1));
    EXPECT_EQ(combine(whole, handle), expected_result(group, 1, 0, tokens));
    torn.cancel(given_up);
  }
}

// A stream runs a wait's two kernels back to back, so this launches them by hand, with the successor's reply between.
TEST_P(MixedFaults, ReplyThatChangesHandsWhileItIsReadGivesNans) {
  using namespace gpu;  // NOLINT(google-build-using-namespace)
  workload::Workbench bench(device().device);
  Device& gpu = bench.device();
  const Pinned<Board> board(gpu);
  const Pinned<HeaderSlot> slots(gpu, 2);  // Its own, and the FFN rank's.
  const Pinned<uint64_t> words(gpu, 2 + StageLog{1}.words());
  const auto memory = [&]<typename T>(T*& pointer) {
    pointer = static_cast<T*>(bench.zeros(kUint8, {sizeof(T)}).data);
  };
  RankMemory rank{.peers = 1,
                  .stages = 1,
                  .incarnation = 7,
                  .board = board.device(),
                  .publications = words.device(),
                  .slots = reinterpret_cast<uint64_t*>(slots.device())};
  Stage stage{.awaited = words.device() + 1, .log = words.device() + 2};
  memory(rank.counters);
  memory(stage.state);
  board.host()->peers[0] = {rank.slots + SlotWords::kSize,
                            static_cast<const std::byte*>(bench.upload(tensor_of({5})).data)};
  board.host()->view_version = 2;

  for (const uint64_t reader : {7, 8}) {
    Copy<PostRequest> send{.rank = rank, .workspace = stage.state, .then = {stage, 1}};
    send.then.header.ranks = 1;
    send.then.header.kind = Kind::kDense;
    gpu.launch(bench.stream(), send);
    bench.finish();
    Header reply;
    slots.host()[0].read(reply);
    slots.host()[1].publish(reply);
    gpu.launch(bench.stream(), AwaitReplies{rank, stage, 0, Kind::kDense, 0, {ShapeDigest().value()}});
    bench.finish();
    reply.incarnation = reader;  // A new link publishes the same reply again, and that is no fault.
    slots.host()[1].publish(reply);
    const MutableTensor out = bench.zeros(kInt32, {1});
    gpu.launch(bench.stream(),
               Copy<FinishRequest>{rank, stage.state, 0, 1, {{{static_cast<std::byte*>(out.data), 0, 4, 0}}}, {stage}});
    EXPECT_THAT(bench.download<int32_t>(out), ElementsAre(reader == 7 ? 5 : -1));
    EXPECT_EQ(board.host()->fault.code, reader == 7 ? Fault::Code::kNone : Fault::Code::kReplaced);
  }
}

TEST_P(MixedFaults, CancelAndCloseEndAWait) {
  const Group group = small_group();
  GpuAttention a = attention(group);
  Ffn f(group, 0, {options(Role::kFfn)});
  a.wait_ready();
  const Handle handle = a.send({1});
  const MutableTensor reply = a.start_wait(handle, 1, Seconds(INFINITY));
  a->cancel(a.stream(), handle);
  EXPECT_THAT(a.download<int32_t>(reply), ElementsAre(-1));
  EXPECT_ERROR(InvalidArgument, a->check(), "was cancelled");
  EXPECT_TRUE(eventually([&] { return f.pending().empty(); }));

  a.start_wait(a.send({2}), 1, Seconds(INFINITY));
  a->close();
  EXPECT_ERROR(Unavailable, a.settle(), "closed");
}

TEST_P(MixedFaults, WhatARankAnsweredBeforeItLeftIsDelivered) {
  const Group group = resolved(small_group());
  Attention a(group, 0, options(Role::kAttention));
  Tokens tokens(group, 5, 0);
  const Handle handle = dispatch(a, tokens);
  {
    GpuFfn f = ffn(group);
    wait_ready(a, f);
    f.serve_one();
  }
  EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, tokens));
  a.cancel(handle);
  EXPECT_ERROR(PeerLost, a.wait(send(a, {1})), "ffn 0");
}

}  // namespace
}  // namespace afdlink::test
