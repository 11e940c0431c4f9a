#include "afdlink/daemon/server/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>
#include <spdlog/spdlog.h>

#include <cmath>
#include <condition_variable>
#include <thread>

namespace afdlink {
namespace {

constexpr Nanos kSnapshotPeriod = 200ms;
constexpr Nanos kScrapePatience = 3s;  // With the control thread, and with a scraper's request.
constexpr int kScrapers = 4;

prometheus::ClientMetric::Histogram in_seconds(const Histogram& histogram) {
  prometheus::ClientMetric::Histogram converted{.sample_sum = histogram.sum_ns / 1e9};
  for (int i = 0; i < Histogram::kBuckets; ++i) {
    converted.sample_count += histogram.counts[i];
    converted.bucket.push_back({converted.sample_count, i + 1 == Histogram::kBuckets ? INFINITY : std::ldexp(1e-6, i)});
  }
  return converted;
}

std::vector<prometheus::MetricFamily> families_of(const SeriesList& snapshot) {
  using prometheus::MetricType;
  constexpr std::array kMetricTypes{MetricType::Counter, MetricType::Gauge, MetricType::Histogram};
  std::vector<prometheus::MetricFamily> families;
  const auto add = [&](const Series& series) {
    const std::string name = std::string("afdlink_") + series.name;
    auto family = std::ranges::find(families, name, &prometheus::MetricFamily::name);
    if (family == families.end())
      family = families.insert(family, {name, series.help, kMetricTypes[static_cast<size_t>(series.type)]});
    prometheus::ClientMetric& metric = family->metric.emplace_back();
    for (const auto& [label, value] : series.labels) metric.label.push_back({label, value});
    metric.counter.value = metric.gauge.value = series.value;
    if (series.type == Series::Type::kHistogram) metric.histogram = in_seconds(series.histogram);
  };
  std::ranges::for_each(snapshot.list(), add);
  add({Series::Type::kGauge,
       "series_left_out",
       "Series beyond the limit",
       {},
       static_cast<double>(snapshot.left_out())});
  return families;
}

// The lock is never held while a snapshot is taken, formatted or sent.
class Snapshots final : public prometheus::Collectable {
 public:
  // The exposer calls this from one thread at a time.
  std::vector<prometheus::MetricFamily> Collect() const override {
    std::unique_lock lock(mutex_);
    taken_.reset();
    wanted_ = true;
    changed_.wait_for(lock, kScrapePatience, [&] { return taken_.has_value(); });
    const std::optional<SeriesList> snapshot = std::exchange(taken_, std::nullopt);
    lock.unlock();
    return snapshot ? families_of(*snapshot) : std::vector<prometheus::MetricFamily>();
  }

  void take_if_wanted(const Server& server) {
    if (!wanted_.exchange(false)) return;
    SeriesList snapshot = server.series();
    const std::lock_guard lock(mutex_);
    taken_ = std::move(snapshot);
    changed_.notify_all();
  }

 private:
  mutable std::atomic<bool> wanted_ = false;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  mutable std::optional<SeriesList> taken_;
};

}  // namespace

struct MetricsEndpoint::State {
  State(const Address& address, EventLoop& loop, const Server& server)
      : exposer(std::make_unique<prometheus::Exposer>(
            std::vector<std::string>{"listening_ports", address.text(), "num_threads", std::to_string(kScrapers),
                                     "request_timeout_ms", std::to_string(kScrapePatience / 1ms)})),
        ticker(loop, kSnapshotPeriod, [this, &server] { snapshots->take_if_wanted(server); }) {
    exposer->RegisterCollectable(snapshots);
  }

  std::shared_ptr<Snapshots> snapshots = std::make_shared<Snapshots>();
  std::unique_ptr<prometheus::Exposer> exposer;
  Ticker ticker;
};

MetricsEndpoint::MetricsEndpoint(const std::string& address, EventLoop& loop, const Server& server) {
  if (address.empty()) return;
  const Address resolved(address);
  // Debian's CivetWeb, which prometheus-cpp serves with, is built without IPv6.
  if (resolved.family() != AF_INET) throw InvalidArgument("--metrics needs an IPv4 address, and {} has none", address);
  try {
    state_ = std::make_unique<State>(resolved, loop, server);
  } catch (const std::runtime_error&) {  // The library's text gives no cause either.
    throw Unavailable("cannot serve metrics on {}: the port is taken or privileged, or the address is not this node's",
                      address);
  }
  const auto port = static_cast<uint16_t>(state_->exposer->GetListeningPorts().at(0));
  spdlog::info("metrics are at http://{}/metrics", HostPort{resolved.host(), port}.text());
}

MetricsEndpoint::~MetricsEndpoint() {
  // Its threads take up to two seconds to notice that they are to stop, and a restart must not pause for that long.
  if (state_) std::thread([exposer = std::move(state_->exposer)] {}).detach();
}

}  // namespace afdlink
