// Reduce groups: what travels, and that the bits never depend on who adds the replies up.
#include <deque>
#include <numeric>
#include <thread>

#include "afdlink/proto/query.h"
#include "support/cluster.h"

namespace afdlink::test {
namespace {

class Reducing : public OwnClusterTest {
 protected:
  // In bfloat16, where the order of the additions shows.
  static Group grouped(int senders, int members) {
    Group group = small_group(senders, members);
    group.hidden = 512;
    group.dtype = Float::kBfloat16;
    group.moe = {.experts = 4 * members, .topk = 8, .reduce_groups = {std::vector<int>(members)}};
    std::iota(group.moe->reduce_groups[0].begin(), group.moe->reduce_groups[0].end(), 0);
    return resolved(group);
  }

  Ffn member(const Group& group, int rank, Seconds sum_wait = kForever) {
    return {group, rank, {{socket(Role::kFfn), kLong}, std::nullopt, 0s, sum_wait}};
  }
  std::deque<Ffn> members(const Group& group, Seconds sum_wait = kForever) {
    std::deque<Ffn> all;
    for (int rank = 0; rank < group.ffn_ranks; ++rank) all.push_back(member(group, rank, sum_wait));
    return all;
  }

  // Runs `exchange`, and returns the bytes that each side has sent meanwhile.
  std::pair<uint64_t, uint64_t> bytes_during(const std::function<void()>& exchange) {
    const auto sent = [&](Role role) { return query_server(socket(role)).bytes; };
    const uint64_t out = sent(Role::kAttention), back = sent(Role::kFfn);
    exchange();
    return {sent(Role::kAttention) - out, sent(Role::kFfn) - back};
  }
  bool remote() const { return GetParam() != "local"; }
};
FOR_EACH_TOPOLOGY(Reducing);

void serve_together(std::deque<Ffn>& ranks, const ReceiveOptions& options = {}) {
  std::deque<std::jthread> threads;
  for (Ffn& rank : ranks) threads.emplace_back([&] { serve_one(rank, options); });
}

TEST_P(Reducing, ATokenCrossesOnceEachWay) {
  Group group = grouped(1, 8);
  group.max_tokens = 64;
  group.moe->experts = 256;
  group.moe->placement.clear();
  group.request_bytes = group.reply_bytes = std::nullopt;
  Attention a = attention(group);
  std::deque<Ffn> ranks = members(group);
  a.wait_ready();
  workload::Tokens tokens(group, group.max_tokens, 1);
  const auto exchange = [&] {
    const Handle handle = dispatch(a, tokens);
    serve_together(ranks);
    EXPECT_EQ(combine(a, handle), expected_result(a.group(), 0, 0, tokens));
    EXPECT_EQ(a.timings(handle).pairs.size(), 8);
  };
  exchange();  // The first may be sent again as readers join.
  const auto [out, back] = bytes_during(exchange);
  const RoutedLayout layout = routed_layout(group);
  EXPECT_EQ(out, remote() ? layout.request_bytes(tokens.count) : 0);
  EXPECT_EQ(back, remote() ? layout.reply_bytes(tokens.count) : 0);
}

TEST_P(Reducing, EachMemberSumsForItsShareOfTheSenders) {
  const Group group = grouped(3, 2);
  std::deque<Attention> senders;
  for (int rank = 0; rank < 3; ++rank) senders.push_back(attention(group, rank));
  std::deque<Ffn> ranks = members(group);
  for (Ffn& rank : ranks) rank.wait_ready();
  workload::Tokens tokens(group, 8, 1);
  const auto exchange = [&] {
    for (Attention& sender : senders) dispatch(sender, tokens);
    serve_together(ranks, {.stage = 0});
    for (int rank = 0; Attention & sender : senders) {
      EXPECT_EQ(combine(sender, sender.open_request(0)), expected_result(group, rank++, 0, tokens));
    }
  };
  exchange();
  EXPECT_EQ(bytes_during(exchange).second, remote() ? 3 * routed_layout(group).reply_bytes(8) : 0);
}

TEST_P(Reducing, RepliesTravelOneByOneIfAMemberIsLate) {
  const Group group = grouped(1, 3);
  Attention a = attention(group);
  std::deque<Ffn> ranks = members(group, kBrief);
  a.wait_ready();
  workload::Tokens tokens(group, 8, 1);
  const uint64_t back = bytes_during([&] {
                          const Handle handle = dispatch(a, tokens);
                          for (const int rank : {1, 0, 2}) serve_one(ranks[rank]);
                          EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, tokens));
                        }).second;
  EXPECT_EQ(back > routed_layout(group).reply_bytes(8), remote());
}

TEST_P(Reducing, MembersThatServeDifferentSendersFirstDoNotWaitForEachOther) {
  const Group group = grouped(2, 2);
  Attention first = attention(group, 0);
  Attention second = attention(group, 1);
  std::deque<Ffn> ranks = members(group);
  wait_ready(ranks[0], ranks[1]);
  workload::Tokens tokens(group, 8, 1);
  const Handle one = dispatch(first, tokens), two = dispatch(second, tokens);
  const auto own_sender_first = [&](int rank) {
    for (const int sender : {rank, 1 - rank}) serve_one(ranks[rank], {.senders = std::span(&sender, 1)});
  };
  const std::jthread a(own_sender_first, 0), b(own_sender_first, 1);
  EXPECT_EQ(combine(first, one), expected_result(group, 0, 0, tokens));
  EXPECT_EQ(combine(second, two), expected_result(group, 1, 0, tokens));
}

TEST_P(Reducing, LosingAMemberIsPeerLostUntilItsSuccessorServes) {
  for (const int lost : {0, 1}) {  // The one that sums, and another.
    const Group group = grouped(1, 2);
    Attention a = attention(group);
    std::deque<Ffn> ranks = members(group);
    wait_ready(a, ranks[0], ranks[1]);
    workload::Tokens tokens(group, 8, 1);
    const Handle handle = dispatch(a, tokens);
    {
      const std::jthread survivor([&] { serve_one(ranks[1 - lost]); });
      ranks[lost].close();
    }
    EXPECT_THROW(combine(a, handle), PeerLost);
    ranks[lost] = member(group, lost);
    serve_one(ranks[lost]);
    EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, tokens));
  }
}

TEST_P(Reducing, LosingASummerThatHadNoRowsIsNoError) {
  const Group group = grouped(1, 3);
  Attention a = attention(group);
  std::deque<Ffn> ranks = members(group);
  a.wait_ready();
  workload::Tokens tokens(group, 8, 1);
  for (int32_t& id : tokens.ids) id = id < 4 ? -1 : id;
  const Handle handle = dispatch(a, tokens);
  serve_one(ranks[1]);
  serve_one(ranks[2]);
  ranks[0].close();
  EXPECT_EQ(combine(a, handle), expected_result(group, 0, 0, tokens));
}

TEST_P(Reducing, AMemberThatFailsIsNamed) {
  const Group group = grouped(1, 2);
  Attention a = attention(group);
  std::deque<Ffn> ranks = members(group);
  a.wait_ready();
  workload::Tokens tokens(group, 8, 1);
  const Handle handle = dispatch(a, tokens);
  Batch batch = ranks[1].receive();
  ranks[1].fail(batch, "out of memory");
  serve_one(ranks[0]);
  EXPECT_THAT([&] { combine(a, handle); },
              ::testing::ThrowsMessage<RemoteError>(::testing::ContainsRegex("ffn 1.*out of memory")));
}

using Timing = ClusterTest;
FOR_EACH_TOPOLOGY(Timing);

// Only lower bounds, and that the parts fit in the whole: a slow machine cannot fail it.
TEST_P(Timing, AHandleSaysWhereItsTimeWent) {
  constexpr Seconds kQueued = 20ms, kComputing = 40ms;
  Group group = small_group(1, 2);
  group.moe->reduce_groups = {{0, 1}};
  Attention a = attention(group);
  Ffn summer = ffn(group, 0);
  Ffn slow = ffn(group, 1);
  wait_ready(a);
  workload::Tokens tokens(group, 8, 1);
  const Handle handle = dispatch(a, tokens);
  EXPECT_THROW(a.timings(handle), InvalidArgument);
  ASSERT_TRUE(eventually([&] { return !slow.pending().empty(); }));
  std::this_thread::sleep_for(kQueued);
  Batch batch = slow.receive();
  std::this_thread::sleep_for(kComputing);
  answer(slow, batch);
  serve_one(summer);
  combine(a, handle);

  const Timings timings = a.timings(handle);
  ASSERT_EQ(timings.pairs.size(), 2);
  EXPECT_GT(timings.pack, 0s);
  EXPECT_GT(timings.combine, 0s);
  EXPECT_GE(timings.pairs[1].compute, 0.99 * kComputing);
  EXPECT_GE(timings.pairs[0].queue, 0.99 * kComputing);
  for (const auto& [rank, wire, queue, compute] : timings.pairs) {
    EXPECT_EQ(wire > 0s, GetParam() != "local");
    EXPECT_GE(queue, 0.99 * kQueued);
    EXPECT_LE(timings.pack + wire + queue + compute + timings.combine, timings.total);
  }

  for (int newer = 0; newer < 127; ++newer) {
    EXPECT_NO_THROW(a.timings(handle));
    const int to = 0;
    const Handle next = send(a, {1}, {.to = std::span(&to, 1)});
    echo_one(summer);
    a.wait(next);
  }
  EXPECT_THROW(a.timings(handle), InvalidArgument);
}

}  // namespace
}  // namespace afdlink::test
