// Seeded random specs, placements and routings, with every stage in flight, against the reference.
#include <algorithm>
#include <deque>

#include "support/cluster.h"
#include "support/random_groups.h"

namespace afdlink::test {
namespace {

using workload::Tokens;

class Property : public ClusterTest, protected RandomGroups {
 protected:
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
    // One thread serves them all, so a member sums only if its turn comes last.
    const std::optional<RankOptions> together = pick(0, 1) == 0 ? std::optional(anywhere()) : std::nullopt;
    for (int rank = 0; rank < group.ffn_ranks; ++rank) {
      servers.emplace_back(group, rank, FfnOptions{together.value_or(anywhere()), std::nullopt, 20us, 0s});
    }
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
      std::ranges::shuffle(servers, random_);
      for (Ffn& server : servers) serve(server);
      for (Attention& sender : senders) {
        for (int stage = 0; stage < group.stages; ++stage, expected.pop_front()) {
          ASSERT_EQ(combine(sender, sender.open_request(stage)), expected.front());
        }
      }
    }
  }
};
FOR_EACH_TOPOLOGY(Property);

TEST_P(Property, RoutedResultsMatchTheReferenceBitForBit) {
  const int seeds = fabric_named(GetParam()).transport == "verbs" ? 12 : 100;  // Verbs may be emulated.
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random_.seed(seed);
    check_group(random_group(small_group()));
  }
}

}  // namespace
}  // namespace afdlink::test
