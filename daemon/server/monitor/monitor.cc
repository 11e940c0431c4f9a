#include "afdlink/daemon/server/monitor/monitor.h"

#include <set>

namespace afdlink {
namespace {

auto seat_of(const RankHistory* history) {
  const Claim& claim = history->rank().claim();
  return std::tie(claim.group.name, claim.role, claim.rank);
}

}  // namespace

// ---- Ranks

void Monitor::watch(std::shared_ptr<const LocalRank> rank, Nanos time) {
  if (busy_.size() + idle_.size() == kMaxRanks) return unwatched_.push_back(std::move(rank));
  std::shared_ptr<GroupHistograms> pairs;
  if (const Claim& claim = rank->claim(); claim.role == Role::kAttention) {
    for (const RankHistory* known : histories()) {
      if (known->pairs() && known->rank().claim().group.name == claim.group.name) pairs = known->pairs();
    }
    if (!pairs) pairs = std::make_shared<GroupHistograms>();
    // A rank of an earlier group of that name may still be here.
    pairs->resize(std::max<size_t>(pairs->size(), claim.group.ffn_ranks));
  }
  idle_.emplace_front(std::move(rank), std::move(pairs), time);
}

void Monitor::forget(const LocalRank& rank, Nanos time) {
  unwatched_.remove_if([&](const auto& known) { return known.get() == &rank; });
  for (std::list<RankHistory>* queue : {&busy_, &idle_}) {
    const auto found = std::ranges::find(*queue, &rank, [](const RankHistory& history) { return &history.rank(); });
    if (found == queue->end()) continue;
    update(*found, time);  // Its last exchanges may be what a trace is after.
    queue->erase(found);
    if (unwatched_.empty()) return;
    watch(unwatched_.front(), time);
    unwatched_.pop_front();
  }
}

std::vector<const RankHistory*> Monitor::histories() const {
  std::vector<const RankHistory*> all;
  for (const std::list<RankHistory>* queue : {&busy_, &idle_}) {
    for (const RankHistory& history : *queue) all.push_back(&history);
  }
  std::ranges::sort(all, {}, seat_of);
  return all;
}

void Monitor::tick(Nanos time) {
  busy_.splice(busy_.end(), idle_, idle_.begin(), std::next(idle_.begin(), std::min(std::ssize(idle_), kIdlePerTick)));
  int64_t spans = 0;
  for (size_t left = busy_.size(); left != 0 && spans < kSpansPerTick; --left) {
    const int64_t read = update(busy_.front(), time);
    spans += read;
    std::list<RankHistory>& queue = read == 0 ? idle_ : busy_;
    queue.splice(queue.end(), busy_, busy_.begin());
  }

  // A tool hangs up once it has read the end, and the channel may have much to send until then.
  recordings_.remove_if([&](Recording& recording) {
    const Nanos overdue = time - recording.began - recording.query.duration_ms * 1ms;
    if (overdue >= 0s) end(recording, false);
    return overdue >= kHelloTimeout;
  });
}

int64_t Monitor::update(RankHistory& history, Nanos time) {
  const uint64_t missed = history.update(time, fresh_);
  if (fresh_.empty() && missed == 0) return 0;
  for (Recording& recording : recordings_) send_chunk(recording, history.rank().claim(), missed);
  int64_t spans = static_cast<int64_t>(std::min(missed, kMaxStages * StageLog::kEntries));  // Nonsense takes time too.
  for (const LoggedExchange& exchange : fresh_) spans += exchange.spans();
  return spans;
}

// ---- Status and metrics

Readings Monitor::readings(Nanos time, const WaitsOf& waits_of) const {
  Readings readings;
  if (!unwatched_.empty())
    readings.trouble = fmt::format("it times {} ranks, and has {} more", kMaxRanks, unwatched_.size());
  for (const RankHistory* history : histories()) {
    RankReading& reading = readings.ranks.emplace_back(history->reading(time));
    if (reading.role == Role::kAttention) reading.waits = waits_of(history->rank());
    for (AwaitedRequest& wait : reading.waits) wait.age_ms = history->request_age(wait.stage, time) / 1ms;
  }
  return readings;
}

void Monitor::add_series(SeriesList& series) const {
  series.gauge("untimed_ranks", "Attached ranks beyond the number that a server times", {}, unwatched_.size());
  std::vector<const RankHistory*> all = histories();
  // Prometheus refuses a series twice, and a replaced rank may not have left yet.
  const auto repeated = std::ranges::unique(all, {}, seat_of);
  all.erase(repeated.begin(), repeated.end());

  for (const RankHistory* history : all) history->add_series(series);
  std::set<const GroupHistograms*> done;
  for (const RankHistory* history : all) {
    if (!history->pairs() || !done.insert(history->pairs().get()).second) continue;
    for (int ffn = 0; const PairHistograms& pair : *history->pairs()) {
      const Labels labels{{"group", history->rank().claim().group.name}, {"ffn", std::to_string(ffn++)}};
      if (!pair.wire.empty()) series.histogram("wire_seconds", "In transit, there and back", labels, pair.wire);
      if (pair.compute.empty()) continue;
      series.histogram("queue_seconds", "From a request's arrival until the FFN rank took it", labels, pair.queue);
      series.histogram("compute_seconds", "From taking a request until its reply", labels, pair.compute);
    }
  }
  for (const RankHistory* history : all) history->add_expert_series(series);
}

// ---- Traces

void Monitor::record(const TraceQuery& query, std::unique_ptr<Channel>& channel, Nanos time) {
  check_range("a trace's milliseconds", query.duration_ms, 1, kMaxTraceMs);
  check_range("a trace's spans", query.spans, 1, kMaxTraceSpans);
  if (recordings_.size() == kMaxRecordings) throw Unavailable("{} traces are under way already", kMaxRecordings);
  const auto recording = recordings_.insert(recordings_.end(), {query, time, std::move(channel)});
  recording->channel->open([](const Message& message, auto&) { kUnexpected(message); },
                           [this, recording](const std::string&) { recordings_.erase(recording); });
}

void Monitor::send_chunk(Recording& recording, const Claim& claim, uint64_t missed) const {
  TraceQuery& query = recording.query;
  if (recording.ended || (!query.group.empty() && query.group != claim.group.name)) return;
  TraceChunk chunk{claim.group.name,      claim.rank, claim.incarnation, recording.began.count(), now().count(),
                   claim.memory.on_gpu(), missed};
  for (const LoggedExchange& exchange : fresh_) {
    query.spans -= exchange.spans();
    if (query.spans < 0) break;
    append_words(exchange, chunk.words);
  }
  recording.channel->send(chunk);
  if (query.spans < 0) end(recording, true);
}

void Monitor::end(Recording& recording, bool full) {
  if (!std::exchange(recording.ended, true)) recording.channel->send(TraceEnd{full});
}

}  // namespace afdlink
