// Seeded random specs, placements and routings, with every stage in flight, against the reference.
#include <algorithm>
#include <deque>
#include <random>

#include "support/cluster.h"

namespace afdlink::test {
namespace {

using workload::Tokens;

class Property : public ClusterTest {
 protected:
  int pick(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  Group random_group() {
    Group group = small_group(pick(1, 3), pick(1, 4));
    group.hidden = std::array{pick(1, 40), pick(100, 700), 128 * pick(1, 40)}[pick(0, 2)];
    group.max_tokens = pick(1, 24);
    group.stages = pick(1, 3);
    group.dtype = static_cast<Float>(pick(0, 2));
    Moe moe{.experts = pick(1, 20), .topk = pick(1, 10), .wire = static_cast<Wire>(pick(0, 1))};
    if (pick(0, 1) == 1) {
      moe.placement.resize(group.ffn_ranks);
      for (int id = 0; id < moe.experts; ++id) {
        const int home = pick(0, group.ffn_ranks - 1);
        for (int rank = 0; rank < group.ffn_ranks; ++rank) {
          if (rank == home || pick(0, 3) == 0) moe.placement[rank].push_back(id);
        }
      }
      for (std::vector<int>& ids : moe.placement) std::ranges::shuffle(ids, random_);
    }
    group.moe = moe;
    return resolved(group);
  }

  // With gaps and repeats, and at times all on a few experts.
  Tokens random_tokens(const Group& group) {
    Tokens tokens(group, pick(0, group.max_tokens), random_());
    const int last = pick(0, 1) == 0 ? tokens.experts - 1 : std::min(2, tokens.experts - 1);
    for (int32_t& id : tokens.ids) id = pick(-1, last);
    return tokens;
  }

  RankOptions anywhere() { return {socket(static_cast<Role>(pick(0, 1))), kLong}; }

  // Serves one request from each sender on each stage.
  void serve(Ffn& ffn) {
    const Group& group = ffn.group();
    const bool lockstep = pick(0, 1) == 1;
    for (int served = 0; served < group.attention_ranks * group.stages;) {
      const int align = std::array{1, 3, 16}[pick(0, 2)];
      Batch batch = ffn.receive(
          {.stage = lockstep ? std::optional(served / group.attention_ranks) : std::nullopt, .align = align});
      for (const int64_t offset : batch.offsets()) EXPECT_EQ(offset % align, 0);
      served += static_cast<int>(batch.requests().size());
      answer(ffn, batch);
    }
  }

  void check_group(const Group& group) {
    std::deque<Attention> senders;
    std::deque<Ffn> servers;
    for (int rank = 0; rank < group.attention_ranks; ++rank) senders.emplace_back(group, rank, anywhere());
    for (int rank = 0; rank < group.ffn_ranks; ++rank) servers.emplace_back(group, rank, FfnOptions{anywhere()});
    for (Attention& sender : senders) sender.wait_ready();
    for (Ffn& server : servers) server.wait_ready();

    for (int layer = 0; layer < 3; ++layer) {
      std::deque<std::vector<std::byte>> expected;
      for (int rank = 0; rank < group.attention_ranks; ++rank) {
        for (int stage = 0; stage < group.stages; ++stage) {
          Tokens tokens = random_tokens(group);
          expected.push_back(expected_result(group, rank, layer, tokens));
          dispatch(senders[rank], tokens, stage, layer);
        }
      }
      for (Ffn& server : servers) serve(server);
      for (Attention& sender : senders) {
        for (int stage = 0; stage < group.stages; ++stage, expected.pop_front()) {
          ASSERT_EQ(combine(sender, sender.open_request(stage)), expected.front());
        }
      }
    }
  }

  std::mt19937 random_;
};
FOR_EACH_TOPOLOGY(Property);

TEST_P(Property, RoutedResultsMatchTheReferenceBitForBit) {
  const int seeds = fabric_named(GetParam()).transport == "verbs" ? 12 : 100;  // Verbs may be emulated.
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random_.seed(seed);
    check_group(random_group());
  }
}

}  // namespace
}  // namespace afdlink::test
