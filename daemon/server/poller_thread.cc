#include "afdlink/daemon/server/poller_thread.h"

#include <algorithm>

#include "afdlink/base/cpu_claim.h"

namespace afdlink {

PollerThread::PollerThread(const std::vector<int>& cpus)
    : thread_([this, cpus] {
        ::pthread_setname_np(::pthread_self(), "afdlink-poller");
        pin_this_thread(cpus);
        run();
      }) {}

PollerThread::~PollerThread() {
  stopping_.store(true);
  signal_eventfd(own_doorbell_.get());
  thread_.join();
}

void PollerThread::run() {
  const auto ready = [this] { return poll() || next_table_.load() != nullptr || stopping_.load(); };
  const auto sleep = [&](Nanos limit) {
    arm();
    return sleeper_.sleep(sleepers(), std::min(limit, table().longest_sleep), ready);
  };
  while (!stopping_.load()) {
    if (PollTable* next = next_table_.load()) {
      adopt(*next);
      next_table_.store(nullptr);
      adopted_.ring();
    }
    if (table().links.empty()) {
      sleep(kMaxSleep);  // Nothing can come but the next table.
    } else {
      wait_until(kForever, ready, sleep);
    }
  }
}

void PollerThread::install(PollTable other) {
  const auto is_current = [&](const PollTable::Link& link) {
    return std::ranges::count(table().links, link.data, &PollTable::Link::data) != 0;
  };
  for (const PollTable::Link& link : other.links) {
    if (!is_current(link)) sleeper_.watch(link.data->connection->wake_fd(), true);
  }
  next_table_.store(&other);
  signal_eventfd(own_doorbell_.get());
  while (!adopted_.sleep(kMaxSleep, [this] { return next_table_.load() == nullptr; })) {
  }
  for (const PollTable::Link& link : other.links) {
    if (!is_current(link)) sleeper_.unwatch(link.data->connection->wake_fd());
  }
}

Fd PollerThread::add_doorbell() {
  Fd doorbell = create_eventfd();
  sleeper_.watch(doorbell.get(), false);
  return doorbell;
}

}  // namespace afdlink
