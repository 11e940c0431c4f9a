#include "afdlink/scheduler/membership.h"

#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr Nanos kSilence = 1s;

class Members : public ::testing::Test {
 protected:
  explicit Members(Nanos opens = 0s) : membership_({.opens = opens}) {
    membership_.join({.name = "a"}, time_);
    membership_.join({.name = "b"}, time_);
  }

  void claim(const std::string& node, uint64_t incarnation, int hidden = 8, bool held = false) {
    membership_.claim(node, {{.name = "g", .hidden = hidden, .max_tokens = 1}, Role::kFfn, 0, incarnation, held},
                      time_);
    advance(0s);
  }

  void advance(Nanos by) {
    const Membership::Outcome outcome = membership_.advance(time_ += by);
    for (const auto& [node, refusal] : outcome.refused) refusals_.push_back(refusal);
    if (outcome.changed) announced_ = *outcome.changed;
  }

  uint64_t holder() const { return announced_.groups.empty() ? 0 : announced_.groups[0].holders.at(0).incarnation; }

  Nanos time_{};
  Membership membership_;
  Cluster announced_;
  std::vector<Refusal> refusals_;
};

TEST_F(Members, SecondClaimWaitsForTheHoldersExitAndIsOtherwiseRefused) {
  claim("a", 1);
  claim("b", 2);
  EXPECT_EQ(holder(), 1);
  membership_.release("a", 1);
  advance(1ms);
  EXPECT_EQ(holder(), 2);

  claim("a", 3);
  advance(kSilence + Membership::kPatience);
  ASSERT_EQ(refusals_.size(), 1);
  EXPECT_EQ(refusals_[0].incarnation, 3);
  EXPECT_THAT(refusals_[0].reason, HasSubstr("on node 'b'"));
}

TEST_F(Members, GroupEndsWithItsLastRankAndItsNameIsFreeForAnotherSpec) {
  claim("a", 1);
  claim("b", 2, 16);
  membership_.release("a", 1);
  advance(1ms);
  EXPECT_EQ(holder(), 2);
  EXPECT_THAT(refusals_, IsEmpty());
}

TEST_F(Members, RankOutlivesASlowRestartOfItsServer) {
  claim("a", 1);
  membership_.disconnect("a", time_);
  advance(5s);
  EXPECT_EQ(holder(), 1);
  EXPECT_FALSE(announced_.nodes[0].connected);
  membership_.join({.name = "a"}, time_);
  claim("a", 1, 8, true);
  advance(5s);
  EXPECT_EQ(holder(), 1);
}

TEST_F(Members, RankThatDiedWithItsServerIsForgotten) {
  claim("a", 1);
  membership_.disconnect("a", time_);
  membership_.join({.name = "a"}, time_);
  advance(kSilence);
  EXPECT_EQ(holder(), 0);
}

TEST_F(Members, HolderOnASilentNodeIsReplacedAndToldWhenItReturns) {
  claim("a", 1);
  membership_.disconnect("a", time_);
  claim("b", 2);
  advance(kSilence - 1ms);
  EXPECT_EQ(holder(), 1);
  advance(1ms);
  EXPECT_EQ(holder(), 2);

  refusals_.clear();  // Its node was not there to hear it.
  membership_.release("b", 2);
  membership_.join({.name = "a"}, time_);
  claim("a", 1, 8, true);
  EXPECT_THAT(refusals_, ElementsAre(::testing::Field(&Refusal::incarnation, 1)));
}

TEST_F(Members, SilentRankIsFencedOnlyWhenANewcomerAsks) {
  claim("a", 1);
  membership_.report("a", {1, true});
  advance(60s);
  EXPECT_TRUE(announced_.groups.at(0).holders.at(0).suspect);
  claim("b", 2);
  EXPECT_EQ(holder(), 2);
  EXPECT_THAT(refusals_, ElementsAre(::testing::Field(&Refusal::incarnation, 1)));
}

TEST_F(Members, GroupsBelongToAUserWhoMayHaveOnlySoMany) {
  const auto claim_as = [&](uint32_t user, int group) {
    const Group spec{.name = std::to_string(group), .hidden = 1, .max_tokens = 1};
    membership_.claim("a", {spec, Role::kFfn, 0, uint64_t{user} * 1000 + group, false, user}, time_);
    advance(0s);
  };
  for (int group = 0; group <= Membership::kMaxGroupsPerUser; ++group) claim_as(7, group);
  claim_as(8, 0);
  ASSERT_EQ(refusals_.size(), 2);
  EXPECT_THAT(refusals_[0].reason, HasSubstr("64 for each user"));
  EXPECT_THAT(refusals_[1].reason, HasSubstr("belongs to user 7"));
}

TEST_F(Members, NodeNameIsUnique) {
  EXPECT_ERROR(Unavailable, membership_.join({.name = "a"}, time_), "already has a server");
}

class MembersAfterRestart : public Members {
 protected:
  MembersAfterRestart() : Members(300ms) {}
};

TEST_F(MembersAfterRestart, HolderGoesBeforeANewcomerThatWasQuicker) {
  claim("b", 2);
  advance(100ms);
  claim("a", 1, 8, true);
  EXPECT_THAT(announced_.nodes, IsEmpty());
  advance(2s);
  EXPECT_EQ(holder(), 1);
  EXPECT_EQ(refusals_.size(), 1);
}

}  // namespace
}  // namespace afdlink::test
