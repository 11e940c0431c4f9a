#include "afdlink/daemon/server/monitor/rank_history.h"

#include "afdlink/base/bits.h"
#include "afdlink/daemon/server/monitor/quantile.h"

namespace afdlink {
namespace {

// In one slice.
constexpr size_t kKeptSamples = 48;
constexpr size_t kKeptRoundTrips = 4096;

// `place` is uniform below the number of values offered so far.
template <typename Value>
void offer_to_reservoir(std::vector<Value>& kept, size_t limit, uint64_t place, const Value& value) {
  if (kept.size() < limit) {
    kept.push_back(value);
  } else if (place < limit) {
    kept[place] = value;
  }
}

Spread spread_of(std::vector<int64_t>& values) { return {quantile(values, 25), quantile(values, 50)}; }

}  // namespace

RankHistory::RankHistory(std::shared_ptr<const LocalRank> rank, std::shared_ptr<GroupHistograms> pairs, Nanos time)
    : rank_(std::move(rank)), pairs_(std::move(pairs)), random_(rank_->claim().incarnation) {
  const Group& group = rank_->claim().group;
  for (int stage = 0; stage < group.stages && rank_->claim().role == Role::kAttention; ++stage)
    stages_.push_back({.log = {rank_->control().log(), stage_log(group), stage}, .first_seen = time});
  slices_.push_back({time, totals()});
}

std::span<const int> RankHistory::experts() const {
  const Claim& claim = rank_->claim();
  if (claim.role != Role::kFfn || !claim.group.moe) return {};
  return claim.group.moe->placement[claim.rank];
}

RankHistory::Totals RankHistory::totals() const {
  Totals sum;
  for (const Stage& stage : stages_) {
    const StageTotals totals = stage.log.totals();
    sum.exchanges += totals.exchanges;
    sum.request_bytes += totals.request_bytes;
    sum.reply_bytes += totals.reply_bytes;
  }
  for (size_t i = 0, count = experts().size(); i < count; ++i) sum.tokens += rank_->control().log()[i].load();
  return sum;
}

// ---- Taking in

uint64_t RankHistory::update(Nanos time, std::vector<LoggedExchange>& fresh) {
  if (time - slices_.back().start >= 1s) slices_.push_back({time, totals()});
  while (time - slices_.front().start > kWindow) slices_.pop_front();

  fresh.clear();
  uint64_t missed = 0;
  for (uint64_t index = 0; Stage & stage : stages_) {
    missed += stage.log.read(fresh);
    const uint64_t sequence = rank_->control().slot(index++).sequence();
    if (std::exchange(stage.sequence, sequence) != sequence) stage.first_seen = time;
  }
  missed_ += missed;

  std::vector<const LoggedExchange*> ordered(fresh.size());  // They are too large to move about.
  std::ranges::transform(fresh, ordered.begin(), [](const LoggedExchange& exchange) { return &exchange; });
  std::ranges::sort(ordered, {}, [](const LoggedExchange* exchange) { return exchange->times.finished_ns; });
  for (const LoggedExchange* exchange : ordered) count(follow(*exchange));
  return missed;
}

// A rank's own time runs from its last post, or the last reply that it waited for, on any stage. Measured on one stage
// alone it would take in the waits on the others, and the narrowest loser of a lockstep race would look far slower.
RankHistory::Sample RankHistory::follow(const LoggedExchange& exchange) {
  const ExchangeTimes& times = exchange.times;
  int64_t free_ns = 0;
  for (const Stage& other : stages_) {
    if (other.posted_ns <= times.started_ns)
      free_ns = std::max(free_ns, other.answered_ns <= times.started_ns ? other.ready_ns : other.posted_ns);
  }
  own_total_ns_ += times.posted_ns - (free_ns == 0 ? times.started_ns : free_ns);

  Stage& stage = stages_[exchange.stage];
  const uint64_t round_ns = std::max<int64_t>(times.posted_ns - stage.posted_ns, 0);
  const uint64_t own_ns = std::min(own_total_ns_ - stage.own_total_ns, round_ns);
  stage.posted_ns = times.posted_ns;
  stage.ready_ns = exchange.ready_ns();
  stage.answered_ns = times.answered_ns;
  stage.own_total_ns = own_total_ns_;
  return {exchange, static_cast<int64_t>(round_ns), static_cast<int64_t>(own_ns)};
}

void RankHistory::count(const Sample& sample) {
  const ExchangeTimes& times = sample.exchange.times;
  round_trip_.add(times.finished_ns - times.started_ns);
  pack_.add(times.posted_ns - times.started_ns);
  combine_.add(times.finished_ns - times.answered_ns);
  if (sample.exchange.follows) own_.add(sample.own_ns);
  for (const int ffn : SetBits(times.ranks)) {
    const PairTimes& pair = sample.exchange.pairs[ffn];
    PairHistograms& histograms = (*pairs_)[ffn];
    if (pair.wire_ns != 0) histograms.wire.add(pair.wire_ns);
    histograms.queue.add(pair.queue.ns());
    histograms.compute.add(pair.compute.ns());
  }

  Slice& slice = slices_.back();
  const uint64_t place = random_() % ++slice.seen;
  offer_to_reservoir(slice.samples, kKeptSamples, place, sample);
  offer_to_reservoir(slice.round_trips, kKeptRoundTrips, place, times.finished_ns - times.started_ns);
}

// ---- Giving out

Nanos RankHistory::request_age(int stage, Nanos time) const {
  return rank_->control().slot(stage).sequence() == stages_[stage].sequence ? time - stages_[stage].first_seen : 0s;
}

RankReading RankHistory::reading(Nanos time) const {
  const Claim& claim = rank_->claim();
  RankReading reading{claim.group.name, claim.role, claim.rank, claim.incarnation};
  const Totals latest = totals();
  const auto rate = [&](uint64_t Totals::*total) {
    const Seconds elapsed = std::max<Nanos>(time - slices_.front().start, 1ms);
    return static_cast<double>(latest.*total - slices_.front().before.*total) / elapsed.count();
  };
  reading.exchanges_per_s = rate(&Totals::exchanges);
  reading.bytes_per_s = rate(&Totals::request_bytes) + rate(&Totals::reply_bytes);
  reading.tokens_per_s = rate(&Totals::tokens);
  if (claim.role == Role::kAttention) {
    summarise(reading);
    return reading;
  }
  constexpr size_t kMaxServing = 256;  // Keeps the readings within a frame.
  for (uint64_t block = 0; block < rank_->layout().blocks && reading.serving.size() < kMaxServing; ++block) {
    HeaderSlot& slot = rank_->control().slot(block);
    if (const uint64_t taken = slot.taken().load(); taken != slot.answered().load()) reading.serving.push_back(taken);
  }
  return reading;
}

void RankHistory::summarise(RankReading& reading) const {
  std::vector<int64_t> values;
  for (const Slice& slice : slices_) values.insert(values.end(), slice.round_trips.begin(), slice.round_trips.end());
  reading.stages =
      static_cast<int>(std::ranges::count_if(stages_, [](const Stage& stage) { return stage.posted_ns != 0; }));
  reading.p50_ns = quantile(values, 50);
  reading.p99_ns = quantile(values, 99);

  const auto spread = [&](const auto& wanted, const auto& value_of) {
    values.clear();
    for (const Slice& slice : slices_) {
      for (const Sample& sample : slice.samples) {
        if (wanted(sample.exchange)) values.push_back(value_of(sample));
      }
    }
    return spread_of(values);
  };
  const auto between = [&](int64_t ExchangeTimes::*from, int64_t ExchangeTimes::*to) {
    return spread([](const LoggedExchange&) { return true; },
                  [&](const Sample& sample) { return sample.exchange.times.*to - sample.exchange.times.*from; });
  };
  const auto follows = [](const LoggedExchange& exchange) { return exchange.follows; };
  reading.pack_ns = between(&ExchangeTimes::started_ns, &ExchangeTimes::posted_ns).median_ns;
  reading.combine_ns = between(&ExchangeTimes::answered_ns, &ExchangeTimes::finished_ns).median_ns;
  const auto reply = [](const Sample& sample) { return sample.exchange.ready_ns() - sample.exchange.times.posted_ns; };
  reading.reply_ns = spread(follows, reply).median_ns;
  reading.round_ns = spread(follows, [](const Sample& sample) { return sample.round_ns; }).median_ns;
  reading.own = spread(follows, [](const Sample& sample) { return sample.own_ns; });
  reading.samples = static_cast<int>(values.size());

  for (int ffn = 0; ffn < rank_->claim().group.ffn_ranks; ++ffn) {
    const auto has = [&](const LoggedExchange& exchange) { return (exchange.times.ranks & bit(ffn)) != 0; };
    PairReading pair{.ffn = ffn};
    pair.wire = spread(has, [&](const Sample& sample) { return sample.exchange.pairs[ffn].wire_ns; });
    pair.queue = spread(has, [&](const Sample& sample) { return sample.exchange.pairs[ffn].queue.ns(); });
    pair.compute = spread(has, [&](const Sample& sample) { return sample.exchange.pairs[ffn].compute.ns(); });
    pair.samples = static_cast<int>(values.size());
    if (pair.samples != 0) reading.pairs.push_back(pair);
  }
}

Labels RankHistory::labels() const {
  const Claim& claim = rank_->claim();
  return {{"group", claim.group.name}, {claim.role == Role::kFfn ? "ffn" : "attention", std::to_string(claim.rank)}};
}

void RankHistory::add_series(SeriesList& series) const {
  const Labels own = labels();
  const auto with = [&](const char* name, const char* value) {
    Labels more = own;
    more.emplace_back(name, value);
    return more;
  };
  const Tally& tally = rank_->control().head().tally;
  if (rank_->claim().role == Role::kFfn) {
    series.counter("reduce_sums_total", "Replies that were summed for a reduce group", own, tally.sums.load());
    series.counter("reduce_misses_total", "Replies of a reduce group that went one by one", own,
                   tally.missed_sums.load());
    return;
  }
  const Totals sum = totals();
  series.counter("exchanges_total", "Finished exchanges", own, sum.exchanges);
  series.counter("request_bytes_total", "Payload of requests", own, sum.request_bytes);
  series.counter("reply_bytes_total", "Payload of replies", own, sum.reply_bytes);
  series.counter("untimed_exchanges_total", "Exchanges that the histograms missed", own, missed_);
  for (const auto& [error, count] :
       {std::pair{"Timeout", &tally.timeouts}, {"PeerLost", &tally.losses}, {"RemoteError", &tally.remote_errors}}) {
    series.counter("failed_waits_total", "Waits for replies that ended in an error", with("error", error),
                   count->load());
  }
  series.histogram("round_trip_seconds", "From the start of packing to the end of combining", own, round_trip_);
  series.histogram("pack_seconds", "Packing a request", own, pack_);
  series.histogram("combine_seconds", "Reading the replies", own, combine_);
  series.histogram("own_seconds", "Time not spent waiting for replies, per round of the stages", own, own_);
}

void RankHistory::add_expert_series(SeriesList& series) const {
  if (!series.has_room_for(experts().size())) return;
  Labels own = labels();
  own.emplace_back("expert", "");
  for (size_t index = 0; const int expert : experts()) {
    own.back().second = std::to_string(expert);
    series.counter("expert_tokens_total", "Rows that an expert's replica has had", own,
                   rank_->control().log()[index++].load());
  }
}

}  // namespace afdlink
