// The server's decisions that need no sockets.
#include <random>

#include "afdlink/daemon/server/feed.h"
#include "afdlink/daemon/server/roster.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<Range> ranges_for(const RoutedLayout& layout, const std::vector<uint64_t>& row_readers, uint64_t readers) {
  std::array<Range, kMaxRanges> ranges;
  const size_t count = routed_ranges(layout, row_readers, readers, ranges);
  return {ranges.begin(), ranges.begin() + count};
}

TEST(RoutedRanges, MergeAcrossSmallGapsOnly) {
  const RoutedLayout layout{.hidden = 4096, .topk = 1};  // Rows of 8 KiB, after 64 bytes of routes.
  EXPECT_THAT(ranges_for(layout, {1, 2, 2, 1, 2, 2, 2, 3}, 1),
              ElementsAre(Range{0, 64 + 4 * 8192}, Range{64 + 7 * 8192, 8192}));
  EXPECT_THAT(ranges_for(layout, {2, 2}, 1), ElementsAre(Range{0, 64}));
  EXPECT_THAT(ranges_for(layout, {}, 1), IsEmpty());
}

TEST(RoutedRanges, CoverEveryNeededRowHoweverScattered) {
  const RoutedLayout layout{.hidden = 7168, .topk = 8, .wire = Wire::kFp8E4m3};
  std::vector<uint64_t> row_readers(4096);
  std::mt19937 random(1);
  for (uint64_t& readers : row_readers) readers = random() % 10 == 0 ? 1 : 2;
  const std::vector<Range> ranges = ranges_for(layout, row_readers, 1);
  for (uint64_t token = 0; token < row_readers.size(); ++token) {
    const uint64_t start = layout.rows_offset(4096) + token * layout.row_stride();
    const auto covers = [&](const Range& range) {
      return range.offset <= start && start + layout.row_stride() <= range.offset + range.bytes;
    };
    ASSERT_TRUE(row_readers[token] != 1 || std::ranges::any_of(ranges, covers)) << token;
  }
  EXPECT_LE(ranges.back().offset + ranges.back().bytes, layout.request_bytes(4096));
}

class Rosters : public ::testing::Test {
 protected:
  Rosters() { update({remote_}, 0s); }

  void update(std::vector<Holder> ffn, Nanos time) {
    ffn.push_back({Role::kAttention, 0, 1, "here"});
    roster_.update({.groups = {{"g", 1, 1, ffn}}}, time);
  }
  std::vector<Holder> ffn() const { return roster_.holders("g", Role::kFfn); }

  const Holder remote_{Role::kFfn, 0, 2, "there"};
  Roster roster_{"here"};
};

TEST_F(Rosters, SchedulersWordOfALossWaitsForTheLastReply) {
  update({}, 0s);
  EXPECT_THAT(ffn(), ElementsAre(remote_));
  EXPECT_THAT(roster_.neighbours(), ElementsAre("there"));
  EXPECT_FALSE(roster_.expire(Roster::kLinger - 1ms));
  EXPECT_TRUE(roster_.expire(Roster::kLinger));
  EXPECT_THAT(ffn(), IsEmpty());
}

TEST_F(Rosters, OwnServersWordIsBelievedAtOnce) {
  roster_.mark_lost(2);
  EXPECT_THAT(ffn(), IsEmpty());
  update({}, 0s);
  EXPECT_THAT(ffn(), IsEmpty());
}

TEST_F(Rosters, SuccessorDisplacesALingeringRank) {
  update({}, 0s);
  const Holder successor{Role::kFfn, 0, 3, "here"};
  update({successor}, 1ms);
  EXPECT_THAT(ffn(), ElementsAre(successor));
  EXPECT_THAT(roster_.neighbours(), IsEmpty());
}

}  // namespace
}  // namespace afdlink::test
