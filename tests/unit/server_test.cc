// The server's decisions that need no sockets.
#include <numeric>
#include <random>

#include "afdlink/daemon/server/feed.h"
#include "afdlink/daemon/server/monitor/monitor.h"
#include "afdlink/daemon/server/monitor/verdict.h"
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

// ---- The verdict

// A healthy group with four ranks to a node, whose readings a test then spoils.
class Scene {
 public:
  Scene(int attention_ranks, int ffn_ranks) : group_{"g", attention_ranks, ffn_ranks} {
    for (const Role role : {Role::kAttention, Role::kFfn}) {
      for (int rank = 0; rank < (role == Role::kFfn ? ffn_ranks : attention_ranks); ++rank) {
        const std::string node = (role == Role::kFfn ? "f" : "a") + std::to_string(rank / 4);
        group_.holders.push_back({role, rank, ranks_.size() + 1, node});
        ranks_.push_back({.role = role,
                          .rank = rank,
                          .incarnation = ranks_.size() + 1,
                          .stages = 3,
                          .samples = 100,
                          .round_ns = 800'000,
                          .own = us(400),
                          .tokens_per_s = 1000});
        for (int ffn = 0; ffn < ffn_ranks && role == Role::kAttention; ++ffn)
          ranks_.back().pairs.push_back({ffn, 100, us(60 + ffn % 7), us(20), us(200 + (rank + ffn) % 5 * 10)});
      }
    }
  }

  static Spread us(int64_t median) { return {median * 900, median * 1000}; }
  RankReading& attention(int rank) { return ranks_[rank]; }
  RankReading& ffn(int rank) { return ranks_[group_.attention_ranks + rank]; }
  Holder& ffn_holder(int rank) { return group_.holders[group_.attention_ranks + rank]; }
  void set(Spread PairReading::*span, Spread time, const std::function<bool(int attention, int ffn)>& where) {
    for (RankReading& rank : ranks_) {
      for (PairReading& pair : rank.pairs) pair.*span = where(rank.rank, pair.ffn) ? time : pair.*span;
    }
  }

  std::vector<std::string> verdict() {
    std::vector<Readings> nodes;
    for (size_t i = 0; i < ranks_.size(); ++i) {
      ranks_[i].reply_ns = 0;
      for (const PairReading& pair : ranks_[i].pairs) {
        ranks_[i].reply_ns =
            std::max(ranks_[i].reply_ns, pair.wire.median_ns + pair.queue.median_ns + pair.compute.median_ns);
      }
      if (nodes.empty() || nodes.back().node != group_.holders[i].node) nodes.push_back({group_.holders[i].node});
      nodes.back().ranks.push_back(ranks_[i]);
    }
    std::vector<std::string> texts;
    for (const Straggler& straggler : judge({group_, nodes}).stragglers) texts.push_back(straggler.text);
    return texts;
  }

 private:
  GroupState group_;
  std::vector<RankReading> ranks_;
};

auto names_only(const std::string& start) { return ElementsAre(::testing::StartsWith(start)); }
auto at_ffn(int rank) {
  return [rank](int /*attention*/, int ffn) { return ffn == rank; };
}

class Verdicts : public ::testing::TestWithParam<int> {
 protected:
  Scene scene_{GetParam(), GetParam()};
};
INSTANTIATE_TEST_SUITE_P(Peers, Verdicts, ::testing::Values(2, 32));

TEST_P(Verdicts, NameNobodyInAHealthyGroup) { EXPECT_THAT(scene_.verdict(), IsEmpty()); }

TEST_P(Verdicts, NameSlowComputeAndNotTheQueueBehindIt) {
  scene_.set(&PairReading::compute, Scene::us(200), [](int, int) { return true; });
  scene_.set(&PairReading::compute, Scene::us(820), at_ffn(1));
  scene_.set(&PairReading::queue, Scene::us(1600), at_ffn(1));
  EXPECT_THAT(scene_.verdict(), ElementsAre("ffn 1 on f0: compute 4.1× its peers (820 µs against 200 µs)"));
  scene_.ffn(1).tokens_per_s *= 4;
  EXPECT_THAT(scene_.verdict(), ElementsAre(::testing::EndsWith("with 4.0× their tokens")));
}

TEST_P(Verdicts, NameASlowMemberOfAReduceGroupAndNotTheOneThatSums) {
  scene_.set(&PairReading::compute, Scene::us(90'000), at_ffn(1));
  scene_.set(&PairReading::queue, Scene::us(90'000), at_ffn(0));
  EXPECT_THAT(scene_.verdict(), names_only("ffn 1 on f0: compute"));
}

TEST_P(Verdicts, NameASlowSenderAndNotThoseWhoWaitForItInLockstep) {
  scene_.attention(1).own = Scene::us(4000);
  scene_.set(&PairReading::queue, Scene::us(3600), [](int attention, int) { return attention != 1; });
  EXPECT_THAT(scene_.verdict(), names_only("attention 1 on a0: own time 10.0× its peers"));
}

TEST_P(Verdicts, NameARankThatDawdlesBetweenBatchesButNotOneWithAFullPipeline) {
  scene_.set(&PairReading::queue, Scene::us(450), at_ffn(0));
  EXPECT_THAT(scene_.verdict(), IsEmpty());
  scene_.set(&PairReading::queue, Scene::us(50'000), at_ffn(0));
  EXPECT_THAT(scene_.verdict(), names_only("ffn 0 on f0: queue"));
}

TEST_P(Verdicts, NameTheRankBehindOneSlowRail) {
  scene_.set(&PairReading::wire, Scene::us(900), at_ffn(1));
  EXPECT_THAT(scene_.verdict(), names_only("ffn 1 on f0: wire"));
}

TEST_P(Verdicts, IgnoreWhatIsSmallOrOccasionalOrSeldomSeen) {
  scene_.set(&PairReading::compute, {210'000, 900'000}, at_ffn(1));
  EXPECT_THAT(scene_.verdict(), IsEmpty());

  for (const auto span : {&PairReading::wire, &PairReading::queue, &PairReading::compute})
    scene_.set(span, Scene::us(4), [](int, int) { return true; });
  scene_.set(&PairReading::compute, Scene::us(40), at_ffn(1));
  EXPECT_THAT(scene_.verdict(), IsEmpty());

  scene_.attention(0).own = Scene::us(90'000);
  scene_.attention(0).samples = 7;
  EXPECT_THAT(scene_.verdict(), IsEmpty());
}

TEST_P(Verdicts, NameWhoeverARequestIsStuckOn) {
  scene_.attention(0).waits = {{.ticket = 9, .age_ms = 900, .awaited = {1}}};
  EXPECT_THAT(scene_.verdict(), IsEmpty());
  scene_.attention(0).waits[0].age_ms = 4200;
  EXPECT_THAT(scene_.verdict(), ElementsAre("ffn 1 on f0: has not taken a request; a request has waited 4.2 s"));
  scene_.attention(0).waits[0].awaited = {0, 1};
  scene_.ffn_holder(1).suspect = true;
  EXPECT_THAT(scene_.verdict(), names_only("ffn 1 on f0: is silent"));
}

TEST(VerdictOnLinks, NamesALinkOrTheNodeThatAllSlowOnesShare) {
  Scene scene(32, 8);
  scene.set(&PairReading::wire, Scene::us(900), [](int attention, int ffn) { return attention / 4 == 2 && ffn >= 4; });
  EXPECT_THAT(scene.verdict(), names_only("the link between a2 and f1: wire"));
  scene.set(&PairReading::wire, Scene::us(900), [](int, int ffn) { return ffn >= 4; });
  EXPECT_THAT(scene.verdict(), names_only("all 8 links of f1"));
}

TEST(VerdictOnLinks, NamesTheOnlyLinkUnlessItsBytesExplainIt) {
  Scene scene(1, 1);
  scene.set(&PairReading::wire, Scene::us(20'000), at_ffn(0));
  EXPECT_THAT(scene.verdict(), names_only("the link between a0 and f0: wire 20.0 ms"));
  scene.attention(0).exchanges_per_s = 50;
  scene.attention(0).bytes_per_s = 50 * 20e6;
  EXPECT_THAT(scene.verdict(), IsEmpty());
}

TEST(VerdictOnDrains, DoesNotCompareWithARankThatHasNoWork) {
  Scene scene(2, 2);
  scene.set(&PairReading::compute, Scene::us(2), at_ffn(1));
  EXPECT_THAT(scene.verdict(), names_only("ffn 0"));
  scene.ffn_holder(1).drain = 1;
  EXPECT_THAT(scene.verdict(), IsEmpty());
}

// ---- The monitor

// An attention rank whose log the test writes.
class LoggingRank {
 public:
  explicit LoggingRank(int rank = 0) {
    std::vector<Fd> descriptors;
    descriptors.push_back(Fd::duplicate(fd_.get()));
    descriptors.push_back(create_shared_memory("outbox", layout_.outbox_bytes()));
    local = std::make_shared<LocalRank>(Claim{group_, Role::kAttention, rank, rank + 1UL}, std::move(descriptors));
  }

  std::atomic<uint64_t>* words(int stage = 0) { return control_.log() + stage * stage_log(group_).words(); }
  // Packing and combining take no time.
  void log(int stage, int64_t posted_ns, int64_t ready_ns, int64_t answered_ns) {
    std::vector<uint64_t> entry;
    LoggedExchange exchange{.times = {posted_ns, posted_ns, answered_ns, answered_ns, 0, 1}};
    exchange.pairs[0].wire_ns = ready_ns - posted_ns;
    append_words(exchange, entry);
    std::copy(entry.begin() + 1, entry.end(), words(stage) + stage_log(group_).entry(words(stage)[0]));
    ++words(stage)[0];
  }

  std::shared_ptr<LocalRank> local;

 private:
  const Group group_ =
      resolved({.name = "g", .attention_ranks = 256, .hidden = 1, .max_tokens = 1, .stages = 2, .request_bytes = 0});
  const OutboxLayout layout_ = outbox_layout(group_, Role::kAttention);
  const Fd fd_ = ControlArea::create(layout_);
  const ControlArea control_{fd_.get(), layout_, Access::kWrite};
};

struct TraceSink final : Channel {
  void open(OnMessage /*on_message*/, OnClose /*on_close*/) override {}
  void send(const Message& message, std::initializer_list<int> /*descriptors*/) override { sent.push_back(message); }
  std::optional<uid_t> peer_user() const override { return 0; }

  std::vector<Message> sent;
};

class Monitors : public ::testing::Test {
 protected:
  Monitors() { monitor_.watch(rank_.local, 0s); }

  RankReading reading(Nanos time) {
    monitor_.tick(time);
    return monitor_.readings(time, [](const LocalRank&) { return std::vector<AwaitedRequest>(); }).ranks.at(0);
  }
  // Over all of its series.
  double metric(std::string_view name) const {
    SeriesList series;
    monitor_.add_series(series);
    double sum = 0;
    for (const Series& one : series.list()) {
      if (one.name == name) sum += std::accumulate(one.histogram.counts.begin(), one.histogram.counts.end(), one.value);
    }
    return sum;
  }

  LoggingRank rank_;
  Monitor monitor_;
};

TEST_F(Monitors, OwnTimeLeavesOutTheWaitsOnOtherStages) {
  // Each exchange follows 100 ns of work, and its reply takes 900. First one stage at a time, then both under way.
  for (int64_t i = 1; i <= 40; ++i) rank_.log(i % 2, i * 1000, i * 1000 + 900, i * 1000 + 900);
  const RankReading in_turn = reading(1s);
  EXPECT_THAT((std::array{in_turn.own.median_ns, in_turn.round_ns, in_turn.p99_ns}), ElementsAre(200, 2000, 900));
  EXPECT_EQ(in_turn.exchanges_per_s, 40);
  EXPECT_EQ(reading(10s).samples, 0);

  for (int64_t i = 200; i < 240; ++i) {
    const int64_t posted_ns = i / 2 * 1000 + i % 2 * 100;
    rank_.log(i % 2, posted_ns, posted_ns + 900, posted_ns + 901);
  }
  const RankReading overlapped = reading(11s);
  EXPECT_THAT((std::array{overlapped.own.median_ns, overlapped.round_ns}), ElementsAre(200, 1000));
}

TEST_F(Monitors, CountWhatWasOverwrittenOrMakesNoSense) {
  for (int64_t i = 1; i <= 300; ++i) rank_.log(0, i * 10, i * 10 + 5, i * 10 + 5);
  rank_.log(0, 9000, 9000, 8000);
  monitor_.tick(1s);
  EXPECT_EQ(metric("exchanges_total"), 301);
  EXPECT_EQ(metric("round_trip_seconds"), 126);
  EXPECT_EQ(metric("untimed_exchanges_total"), 175);
}

TEST_F(Monitors, SurviveALogFullOfNoise) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 100; ++round) {
    for (uint64_t i = 0; i < 2 * StageLog{1}.words(); ++i) rank_.words()[i] = random() >> random() % 64;
    const RankReading noise = reading(round * kTick);
    ASSERT_GE(noise.own.low_ns, 0);
    ASSERT_LE(noise.p50_ns, noise.p99_ns);
  }
  EXPECT_GT(metric("round_trip_seconds"), 0);  // Some of it passes for times.
}

TEST_F(Monitors, LookAtAFewIdleRanksPerTickAndWatchALimitedNumber) {
  std::list<LoggingRank> others;
  for (size_t rank = 1; rank <= Monitor::kMaxRanks; ++rank) {
    monitor_.watch(others.emplace_back(static_cast<int>(rank)).local, 0s);
    others.back().log(0, 1, 2, 2);
  }
  monitor_.tick(0s);
  EXPECT_EQ(metric("round_trip_seconds"), Monitor::kIdlePerTick);
  for (int i = 0; i < 7; ++i) monitor_.tick(0s);
  EXPECT_EQ(metric("round_trip_seconds"), Monitor::kMaxRanks - 1);
  EXPECT_EQ(metric("untimed_ranks"), 1);
  monitor_.forget(*rank_.local, 0s);
  EXPECT_EQ(metric("untimed_ranks"), 0);
  EXPECT_EQ(metric("exchanges_total"), Monitor::kMaxRanks);
}

TEST_F(Monitors, EndATraceAtItsLimitAndRefuseTooMany) {
  auto* sink = new TraceSink;
  std::unique_ptr<Channel> channel(sink);
  EXPECT_THROW(monitor_.record({kMaxTraceMs + 1, 1}, channel, 0s), InvalidArgument);
  monitor_.record({1000, 15}, channel, 0s);
  for (int64_t i = 1; i <= 3; ++i) rank_.log(1, i * 10, i * 10 + 5, i * 10 + 5);
  monitor_.tick(kTick);
  ASSERT_EQ(sink->sent.size(), 2);
  EXPECT_TRUE(std::get<TraceEnd>(sink->sent[1]).full);
  std::span<const uint64_t> words = std::get<TraceChunk>(sink->sent[0]).words;
  EXPECT_EQ(take_exchange(words).ready_ns(), 15);
  EXPECT_EQ(take_exchange(words).stage, 1);
  EXPECT_THROW(take_exchange(words), InvalidArgument);

  for (size_t i = 1; i < Monitor::kMaxRecordings; ++i)
    monitor_.record({1000, 15}, channel = std::make_unique<TraceSink>(), 0s);
  EXPECT_THROW(monitor_.record({1000, 15}, channel = std::make_unique<TraceSink>(), 0s), Unavailable);
  monitor_.tick(10s);
  EXPECT_NO_THROW(monitor_.record({1000, 15}, channel, 10s));
}

TEST(MetricSeries, StopAtTheirLimitAndBucketByPowersOfTwo) {
  Histogram histogram;
  for (const int64_t ns : std::array<int64_t, 5>{0, 1000, 1001, 2000, INT64_MAX}) histogram.add(ns);
  EXPECT_THAT((std::array{histogram.counts[0], histogram.counts[1], histogram.counts.back()}), ElementsAre(2, 2, 1));
  SeriesList series;
  for (int i = 0; i < 715; ++i) series.histogram("h", "", {}, histogram);
  EXPECT_EQ(series.list().size(), 714);
  EXPECT_EQ(series.left_out(), 28);
}

}  // namespace
}  // namespace afdlink::test
