#include "afdlink/daemon/server/poller.h"

#include <algorithm>

#include "afdlink/base/cpu_claim.h"

namespace afdlink {
namespace {

// Routes what arrives on a link to that link's mirrors.
class Arrivals final : public Receiver {
 public:
  explicit Arrivals(const PollTable::Link& link) : link_(link) {}

  const Region* target(uint64_t name) override {
    const PollTable::Incoming* incoming = find(name);
    return incoming == nullptr ? nullptr : &incoming->mirror->region();
  }

  void on_header(std::span<const std::byte> header) override {
    Notice notice;
    if (header.size() < sizeof notice) return;
    std::memcpy(&notice, header.data(), sizeof notice);
    if (const PollTable::Incoming* incoming = find(notice.mirror)) {
      news = incoming->mirror->receive(notice, header.subspan(sizeof notice), incoming->readers) || news;
    }
  }

  bool news = false;

 private:
  const PollTable::Incoming* find(uint64_t id) const {
    const auto found = std::ranges::lower_bound(link_.mirrors, id, {}, [](auto& entry) { return entry.mirror->id(); });
    return found != link_.mirrors.end() && found->mirror->id() == id ? &*found : nullptr;
  }

  const PollTable::Link& link_;
};

}  // namespace

Poller::Poller(const std::vector<int>& cpus)
    : control_fd_(ControlArea::create({})),
      control_(control_fd_.get(), {}, Access::kWrite),
      eventfd_(create_eventfd()),
      news_fd_(create_eventfd()),
      sleeper_(eventfd_.get()),
      thread_([this, cpus] {
        ::pthread_setname_np(::pthread_self(), "afdlink-poller");
        pin_this_thread(cpus);
        run();
      }) {}

Poller::~Poller() {
  stopping_.store(true);
  signal_eventfd(eventfd_.get());
  thread_.join();
}

void Poller::run() {
  const auto ready = [this] { return poll(); };
  const auto sleep = [&](Nanos limit) {
    for (const PollTable::Link& link : table_.links) {
      if (!link.data->failed.load(std::memory_order_relaxed)) link.data->connection->arm();
    }
    return sleeper_.sleep(control_.head().sleepers, limit, ready);
  };
  while (!stopping_.load()) {
    if (next_table_.load() != nullptr) adopt_table();
    if (table_.links.empty()) {
      sleep(kMaxSleep);  // Nothing can come but the next table.
    } else {
      wait_until(kForever, ready, sleep);
    }
  }
}

bool Poller::poll() {
  bool progress = next_table_.load() != nullptr || stopping_.load();
  for (const PollTable::Link& link : table_.links) progress = poll_link(link) || progress;
  return progress;
}

bool Poller::poll_link(const PollTable::Link& link) {
  if (link.data->failed.load(std::memory_order_relaxed)) return false;
  Connection& connection = *link.data->connection;
  bool progress = false;
  for (const auto& [feed, order] : link.feeds) progress = feed->pump(order, connection, traffic_) || progress;
  Arrivals arrivals(link);
  progress = connection.poll(arrivals) || progress;

  const bool failed = connection.failed();
  if (failed) link.data->failed.store(true);
  if (failed || arrivals.news) signal_eventfd(news_fd_.get());
  return progress;
}

void Poller::install(PollTable table) {
  const auto holds = [](const PollTable& haystack, const PollTable::Link& link) {
    return std::ranges::count(haystack.links, link.data, &PollTable::Link::data) != 0;
  };
  for (const PollTable::Link& link : table.links) {
    if (!holds(table_, link)) sleeper_.watch(link.data->connection->wake_fd());
  }
  std::unique_lock lock(mutex_);
  next_table_.store(&table);
  signal_eventfd(eventfd_.get());
  adopted_.wait(lock, [this] { return next_table_.load() == nullptr; });
  for (const PollTable::Link& link : table.links) {
    if (!holds(table_, link)) sleeper_.unwatch(link.data->connection->wake_fd());
  }
}

void Poller::adopt_table() {
  const std::lock_guard lock(mutex_);
  std::swap(table_, *next_table_.exchange(nullptr));
  for (const PollTable::Link& link : table_.links) {
    for (const auto& [mirror, readers] : link.mirrors) mirror->admit(readers);
  }
  adopted_.notify_one();
}

}  // namespace afdlink
