// Reduce groups and timings, with members and senders on the GPU.
#include <numeric>
#include <thread>

#include "afdlink/proto/query.h"
#include "gpu/fixture.h"

namespace afdlink::test {
namespace {

class Sums : public GpuTest {
 protected:
  // In bfloat16, where the order of the additions shows.
  static Group grouped(int senders, int ffn_ranks, std::vector<std::vector<int>> reduce_groups) {
    Group group = small_group(senders, ffn_ranks);
    group.hidden = 264;
    group.max_tokens = 40;
    group.dtype = Float::kBfloat16;
    group.moe = {.experts = 3 * ffn_ranks, .topk = 8, .reduce_groups = std::move(reduce_groups)};
    return resolved(group);
  }

  FfnOptions waiting(Seconds sum_wait) const { return {options(Role::kFfn), std::nullopt, 0s, sum_wait}; }

  void start(const Group& group, Seconds sum_wait) {
    for (int rank = 0; rank < group.attention_ranks; ++rank)
      senders_.emplace_back(group, rank, device(), options(Role::kAttention));
    for (int rank = 0; rank < group.ffn_ranks; ++rank) members_.emplace_back(group, rank, device(), waiting(sum_wait));
    for (GpuAttention& sender : senders_) sender.wait_ready();
    for (GpuFfn& member : members_) member.wait_ready();
  }

  // Serves in the order given, and returns the rows of replies that have crossed the wire.
  uint64_t exchange(const Group& group, const std::vector<int>& order, bool in_turn) {
    const uint64_t before = query_server(socket(Role::kFfn)).bytes;
    workload::Tokens tokens(group, group.max_tokens, ++exchanges_);
    for (GpuAttention& sender : senders_) sender.dispatch(tokens);
    std::deque<GpuFfn::Received> batches;
    std::deque<MutableTensor> outputs;
    for (const int rank : order) {
      GpuFfn& member = members_[rank];
      const auto& [batch, place] = batches.emplace_back(rank % 2 == 0 ? member.receive() : member.accept({.stage = 0}));
      member.run_experts(member.rank, rank, place,
                         outputs.emplace_back(member.zeros(kBfloat16, {batch.rows(), group.hidden})));
    }
    for (size_t i = 0; const int rank : order) {
      members_[rank]->respond(members_[rank].stream(), batches[i].batch, outputs[i]);
      if (in_turn) members_[rank].settle();
      ++i;
    }
    for (GpuAttention& sender : senders_) {
      EXPECT_EQ(sender.combine(sender->last_request(0)), expected_result(group, sender.index, 0, tokens));
    }
    return (query_server(socket(Role::kFfn)).bytes - before) / routed_layout(group).plain_row_bytes();
  }

  std::deque<GpuAttention> senders_;
  std::deque<GpuFfn> members_;
  int exchanges_ = 0;
};
class MixedSums : public Sums {};
class WideSums : public Sums {};
FOR_EACH_SETTING(WideSums, std::vector<Setting>({{settings()[0].back_end, 2, "host"}}));
FOR_EACH_SETTING(Sums, settings());
FOR_EACH_SETTING(MixedSums, settings_beside_cpu_ranks());

TEST_P(Sums, EachTokenComesBackOnceAndEveryMemberIsTimed) {
  const Group group = grouped(4, 3, {{0, 1, 2}});
  start(group, kLong);
  const uint64_t once = GetParam().nodes == 1 ? 0 : 4 * 40;
  // A member may not have mapped the others yet.
  EXPECT_TRUE(eventually([&] { return exchange(group, {0, 1, 2}, false) == once; }));
  const Timings timings = senders_[1]->timings(senders_[1]->last_request(0));
  ASSERT_EQ(timings.pairs.size(), 3);
  EXPECT_GT(timings.pack, 0s);
  EXPECT_GT(timings.combine, 0s);
  for (const auto& [rank, wire, queue, compute] : timings.pairs) {
    EXPECT_EQ(wire > 0s, GetParam().nodes == 2);
    EXPECT_GT(compute, 0s);
    EXPECT_LT(compute, timings.total);
  }
}

TEST_P(Sums, InterleavedGroupsGiveTheSameBitsWhicheverOfThemAreSummed) {
  const Group group = grouped(1, 6, {{0, 3, 5}, {1, 4}});
  start(group, 0s);
  const uint64_t none = exchange(group, {0, 1, 2, 3, 4, 5}, true);
  exchange(group, {3, 5, 0, 1, 2, 4}, true);
  const uint64_t both = exchange(group, {5, 4, 3, 2, 1, 0}, true);
  EXPECT_EQ(both < none, GetParam().nodes == 2);
}

TEST_P(WideSums, OfMoreMembersThanAWarpHasLanes) {
  std::vector<int> order(34);
  std::iota(order.rbegin(), order.rend(), 0);
  const Group group = grouped(1, 34, {order});
  start(group, 0s);
  EXPECT_TRUE(eventually([&] { return exchange(group, order, true) == 40; }));
}

TEST_P(MixedSums, MembersMayRunAnywhereAndOneThatIsLostEndsTheWait) {
  const Group group = grouped(2, 2, {{0, 1}});
  Attention first(group, 0, options(Role::kAttention)), second(group, 1, options(Role::kAttention));
  GpuFfn on_gpu(group, 0, device(), waiting(kForever));
  Ffn on_cpu(group, 1, waiting(kLong));
  wait_ready(first, second, on_gpu, on_cpu);
  workload::Tokens tokens(group, 9, 1);
  const Handle one = dispatch(first, tokens), two = dispatch(second, tokens);
  std::thread fellow([&] { serve_one(on_cpu, {.stage = 0}); });
  on_gpu.serve_one();
  fellow.join();
  EXPECT_EQ(combine(first, one), expected_result(group, 0, 0, tokens));
  EXPECT_EQ(combine(second, two), expected_result(group, 1, 0, tokens));

  const Handle three = dispatch(first, tokens);
  const int sender = 0;
  GpuFfn::Received received = on_gpu.receive({.senders = std::span(&sender, 1)});
  const MutableTensor y = on_gpu.zeros(kBfloat16, {received.batch.rows(), group.hidden});
  on_gpu.run_experts(on_gpu.rank, 0, received.destination, y);
  on_gpu->respond(on_gpu.stream(), received.batch, y);
  on_cpu.close();
  on_gpu.settle();
  EXPECT_THROW(combine(first, three), PeerLost);
  Ffn successor(group, 1, waiting(kLong));
  serve_one(successor);
  EXPECT_EQ(combine(first, three), expected_result(group, 0, 0, tokens));
}

}  // namespace
}  // namespace afdlink::test
