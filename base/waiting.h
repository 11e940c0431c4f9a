// The one waiting policy, for pollers and ranks alike. It never executes a pause instruction or a fixed sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "afdlink/base/clock.h"
#include "afdlink/base/fd.h"

namespace afdlink {

// Decides what a thread does between two fruitless polls, from what its earlier yields showed about its core.
class Pacer {
 public:
  enum class Step : uint8_t { kPoll, kYield, kSleep };

  static constexpr Nanos kIdleAfter = 20ms;    // Longer than the gap between two decode steps.
  static constexpr Nanos kProbeEvery = 50us;   // A thread alone on its core yields this often, to learn if it still is.
  static constexpr Nanos kSlowYield = 1ms;     // Only a CPU-bound neighbour keeps the core for this long.
  static constexpr Nanos kMinCrowded = 2ms;    // How long it then sleeps instead of yielding. Doubles while that lasts,
  static constexpr Nanos kMaxCrowded = 256ms;  // up to this.
  static constexpr int kYieldsPerCensus = 1024;  // The kernel may pass a runnable neighbour over many times in a row.

  Step next(Nanos waiting_since, Nanos time) const;

  // Returns whether the caller should now report its count of context switches to `census`.
  bool yielded(Nanos before, Nanos after);
  void census(int64_t context_switches);

 private:
  bool alone_ = false;
  int yields_ = 0;
  int64_t context_switches_ = -1;
  Nanos last_yield_{};
  Nanos crowded_until_{};
  Nanos crowded_for_{};
};

// Applies the calling thread's Pacer: yields if it says so, and returns what it said.
Pacer::Step pace(Nanos waiting_since, Nanos time);

// No sleep is longer than this, so a lost wake-up is a delay and never a hang.
inline constexpr Nanos kMaxSleep = 50ms;

// Polls `ready` until it returns true or `timeout` passes. `sleep(limit)` must announce that it sleeps, poll once more
// and return true if that succeeds, and otherwise block for at most `limit`.
template <typename Ready, typename Sleep>
bool wait_until(Nanos timeout, Ready&& ready, Sleep&& sleep) {
  constexpr int kPollsPerClockRead = 16;
  if (ready()) return true;
  const Nanos start = now();
  const Nanos deadline = start + std::min(timeout, kForever);
  for (Nanos time = start; time < deadline; time = now()) {
    const Pacer::Step step = pace(start, time);
    // epoll counts in milliseconds, so the last one is polled.
    if (step == Pacer::Step::kSleep && deadline - time >= 1ms && sleep(std::min(deadline - time, kMaxSleep))) {
      return true;
    }
    for (int polls = step == Pacer::Step::kPoll ? kPollsPerClockRead : 1; polls > 0; --polls) {
      if (ready()) return true;
    }
  }
  return false;
}

Fd create_eventfd();
void signal_eventfd(int fd);

// Wakes another process's sleeping threads. Ring it after a sequentially consistent write of what they wait for: either
// the ringer sees a sleeper's announcement, or the sleeper's last poll sees the write.
struct Bell {
  const std::atomic<uint32_t>* sleepers = nullptr;
  int eventfd = -1;

  void ring() const {
    if (sleepers != nullptr && sleepers->load() != 0) signal_eventfd(eventfd);
  }
};

// Where one thread sleeps. It watches its eventfd edge-triggered and never reads it, so any number of Sleepers can
// share one eventfd without taking each other's wake-ups.
class Sleeper {
 public:
  explicit Sleeper(int eventfd);

  void watch(int fd);  // Also wakes when `fd` becomes readable or writable.
  void unwatch(int fd);

  // The `sleep` of wait_until.
  template <typename Ready>
  bool sleep(std::atomic<uint32_t>& sleepers, Nanos limit, Ready&& ready) {
    const Announcement announcement(sleepers);
    if (ready()) return true;
    block(limit);
    return false;
  }

 private:
  class Announcement {
   public:
    explicit Announcement(std::atomic<uint32_t>& sleepers) : sleepers_(sleepers) { sleepers_.fetch_add(1); }
    Announcement(const Announcement&) = delete;
    Announcement& operator=(const Announcement&) = delete;
    ~Announcement() { sleepers_.fetch_sub(1); }

   private:
    std::atomic<uint32_t>& sleepers_;
  };

  void add(int fd, uint32_t events);
  void block(Nanos limit);

  Fd epoll_;
};

}  // namespace afdlink
