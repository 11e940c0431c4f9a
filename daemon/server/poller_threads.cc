#include "afdlink/daemon/server/poller_threads.h"

#include <algorithm>

#include "afdlink/base/cpu_claim.h"

namespace afdlink {
namespace {

bool has(const PollTable& table, const PollTable::Link& link) {
  return std::ranges::count(table.links, link.data, &PollTable::Link::data) != 0;
}

}  // namespace

PollerThreads::PollerThreads(const std::vector<std::vector<int>>& cpus) : Poller(static_cast<int>(cpus.size())) {
  for (int index = 0; index < count(); ++index) threads_.emplace_back(*this, index, cpus[index]);
}

void PollerThreads::install(PollTable table) {
  // A mirror may move to another poller with its link's next connection. The last one must have let go of it by then.
  for (Thread& thread : threads_) {
    const auto is_dropped = [&](const PollTable::Link& link) { return !has(table, link); };
    if (count() == 1 || std::ranges::none_of(thread.table().links, is_dropped)) continue;
    PollTable kept = thread.table();
    std::erase_if(kept.links, is_dropped);
    thread.install(std::move(kept));
  }
  for (int index = 0; Thread & thread : threads_) {
    PollTable own{.longest_sleep = table.longest_sleep};
    for (PollTable::Link& link : table.links) {
      if (link.poller == index) own.links.push_back(std::move(link));
    }
    thread.install(std::move(own));
    ++index;
  }
}

Fd PollerThreads::add_doorbell() {
  Fd doorbell = create_eventfd();
  for (Thread& thread : threads_) thread.sleeper().watch(doorbell.get(), false);
  return doorbell;
}

void PollerThreads::remove_doorbell(const Fd& doorbell) {
  for (Thread& thread : threads_) thread.sleeper().unwatch(doorbell.get());
}

std::optional<int> PollerThreads::find_stalled() {
  std::optional<int> stalled;
  for (int index = 0; Thread & thread : threads_) {
    if (!thread.take_pulse()) stalled = index;
    ++index;
  }
  return stalled;
}

PollerThreads::Thread::Thread(PollerThreads& owner, int index, const std::vector<int>& cpus)
    : owner_(owner), share_(owner.share(index)) {
  sleeper_.watch(doorbell_.get(), false);
  thread_ = std::thread([this, cpus] {
    ::pthread_setname_np(::pthread_self(), "afdlink-poller");
    pin_this_thread(cpus);
    run();
  });
}

PollerThreads::Thread::~Thread() {
  stopping_.store(true);
  signal_eventfd(doorbell_.get());
  thread_.join();
}

void PollerThreads::Thread::run() {
  // While one poller is counted as asleep, every rank rings. One that feeds nothing has no need of that.
  std::atomic<uint32_t> uncounted = 0;
  const auto ready = [this] {
    pulse_.store(true, std::memory_order_relaxed);
    return owner_.poll(share_) || next_table_.load() != nullptr || stopping_.load();
  };
  const auto sleep = [&](Nanos limit) {
    arm(share_);
    const bool feeds = std::ranges::any_of(table().links, [](const auto& link) { return !link.feeds.empty(); });
    return sleeper_.sleep(feeds ? owner_.sleepers() : uncounted, std::min(limit, table().longest_sleep), ready);
  };
  while (!stopping_.load()) {
    if (PollTable* next = next_table_.load()) {
      adopt(share_, *next);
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

void PollerThreads::Thread::install(PollTable other) {
  for (const PollTable::Link& link : other.links) {
    if (!has(table(), link)) sleeper_.watch(link.data->connection->wake_fd(), true);
  }
  next_table_.store(&other);
  signal_eventfd(doorbell_.get());
  while (!adopted_.sleep(kMaxSleep, [this] { return next_table_.load() == nullptr; })) {
  }
  for (const PollTable::Link& link : other.links) {
    if (!has(table(), link)) sleeper_.unwatch(link.data->connection->wake_fd());
  }
}

}  // namespace afdlink
