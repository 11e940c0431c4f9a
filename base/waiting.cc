#include "afdlink/base/waiting.h"

#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <array>
#include <climits>

namespace afdlink {

Pacer::Step Pacer::next(Nanos waiting_since, Nanos time) const {
  if (time < crowded_until_ || time - waiting_since >= kIdleAfter) return Step::kSleep;
  if (alone_ && time - std::max(waiting_since, last_yield_) < kProbeEvery) return Step::kPoll;
  return Step::kYield;
}

bool Pacer::yielded(Nanos before, Nanos after) {
  last_yield_ = after;
  if (after - before >= kSlowYield) {
    const bool still_crowded = before - crowded_until_ < crowded_for_;
    crowded_for_ = still_crowded ? std::min(2 * crowded_for_, kMaxCrowded) : kMinCrowded;
    crowded_until_ = after + crowded_for_;
  }
  return alone_ || ++yields_ >= kYieldsPerCensus;
}

void Pacer::census(int64_t context_switches) {
  alone_ = context_switches == context_switches_;
  context_switches_ = context_switches;
  yields_ = 0;
}

Pacer::Step pace(Nanos waiting_since, Nanos time) {
  thread_local Pacer pacer;
  const Pacer::Step step = pacer.next(waiting_since, time);
  if (step == Pacer::Step::kYield) {
    ::sched_yield();
    if (pacer.yielded(time, now())) {
      rusage usage{};
      ::getrusage(RUSAGE_THREAD, &usage);
      pacer.census(usage.ru_nivcsw);  // A yield that another task took up counts as involuntary.
    }
  }
  return step;
}

static timespec to_timespec(Nanos span) { return {.tv_sec = span / 1s, .tv_nsec = (span % 1s).count()}; }

void Bell::wake_all() {
  rings.fetch_add(1);
  ::syscall(SYS_futex, &rings, FUTEX_WAKE, INT_MAX);
}

void Bell::block(uint32_t heard, Nanos limit) {
  const timespec timeout = to_timespec(limit);
  ::syscall(SYS_futex, &rings, FUTEX_WAIT, heard, &timeout);
}

Fd create_eventfd() { return Fd(checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")); }

void signal_eventfd(int fd) { ::eventfd_write(fd, 1); }

Sleeper::Sleeper() : epoll_(checked(::epoll_create1(EPOLL_CLOEXEC), "create an epoll instance")) {}

void Sleeper::watch(int fd, bool also_writable) {
  epoll_event event{.events = EPOLLET | EPOLLIN | (also_writable ? uint32_t{EPOLLOUT} : 0)};
  checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "watch a descriptor");
}

void Sleeper::unwatch(int fd) { ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

void Sleeper::block(Nanos limit) {
  std::array<epoll_event, 16> events;
  if (limit < 1ms) {  // Finer than epoll_wait counts.
    pollfd any{.fd = epoll_.get(), .events = POLLIN};
    const timespec timeout = to_timespec(limit);
    if (::ppoll(&any, 1, &timeout, nullptr) == 0) return;
  }
  ::epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(limit / 1ms));
}

}  // namespace afdlink
