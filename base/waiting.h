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
// A GPU can wake nobody, so whoever waits on one sleeps in steps of this.
inline constexpr Nanos kGpuSleep = 100us;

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
    // Sleeps overshoot, so the last millisecond is polled.
    if (step == Pacer::Step::kSleep && deadline - time >= 1ms && sleep(std::min(deadline - time, kMaxSleep))) {
      return true;
    }
    for (int polls = step == Pacer::Step::kPoll ? kPollsPerClockRead : 1; polls > 0; --polls) {
      if (ready()) return true;
    }
  }
  return false;
}

// Counts a thread among the sleepers for as long as it lives. Whoever wakes it first makes a sequentially consistent
// write of what it waits for: then either the waker sees the announcement, or the sleeper's last poll sees the write.
class Announcement {
 public:
  explicit Announcement(std::atomic<uint32_t>& sleepers) : sleepers_(sleepers) { sleepers_.fetch_add(1); }
  Announcement(const Announcement&) = delete;
  Announcement& operator=(const Announcement&) = delete;
  ~Announcement() { sleepers_.fetch_sub(1); }

 private:
  std::atomic<uint32_t>& sleepers_;
};

// Where a rank's threads sleep, in shared memory. It is a futex because ringing one can never block, whatever its owner
// does; the owner of an eventfd could stall a poller that writes to it.
struct Bell {
  std::atomic<uint32_t> sleepers;
  std::atomic<uint32_t> rings;

  void ring() {
    if (sleepers.load() != 0) wake_all();
  }

  // The `sleep` of wait_until.
  template <typename Ready>
  bool sleep(Nanos limit, Ready&& ready) {
    const Announcement announcement(sleepers);
    const uint32_t heard = rings.load();
    if (ready()) return true;
    block(heard, limit);
    return false;
  }

 private:
  void wake_all();
  void block(uint32_t heard, Nanos limit);
};

Fd create_eventfd();
void signal_eventfd(int fd);

// Where a poller sleeps: on its connections, and on an eventfd for each of those who may wake it. It watches them
// edge-triggered and never reads one, so nobody can make it block or take another's wake-up.
class Sleeper {
 public:
  Sleeper();

  void watch(int fd, bool also_writable);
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
  void block(Nanos limit);

  Fd epoll_;
};

}  // namespace afdlink
