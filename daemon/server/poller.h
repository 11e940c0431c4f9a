// The server's data path. It works from a table that the control thread builds, and allocates only when it gets a new
// one.
#pragma once

#include <atomic>
#include <vector>

#include "afdlink/daemon/server/agenda.h"

namespace afdlink {

// By itself it has no thread: whoever calls `poll` also calls `install`. PollerThreads separates the two.
class Poller {
 public:
  explicit Poller(int count = 1);
  virtual ~Poller() = default;

  // How many pollers a table can deal its connections to.
  int count() const { return static_cast<int>(shares_.size()); }
  // Returns once the previous table is no longer polled. That one is destroyed on the calling thread.
  virtual void install(PollTable table) { adopt(shares_[0], table); }
  // Returns whether anything happened.
  bool poll() { return poll(shares_[0]); }

  // A rank wakes the pollers with an eventfd of its own, if this control area counts a sleeper.
  int control_fd() const { return control_fd_.get(); }
  virtual Fd add_doorbell() { return create_eventfd(); }
  virtual void remove_doorbell(const Fd& /*doorbell*/) {}
  // Signalled when a connection fails or a mirror ends.
  int news_fd() const { return news_fd_.get(); }

  Traffic traffic() const;

 protected:
  // One poller's part of the work.
  struct alignas(128) Share {
    PollTable table;
    Agenda agenda;
    TrafficCounters traffic;
  };

  Share& share(int poller) { return shares_[poller]; }
  std::atomic<uint32_t>& sleepers() const { return control_.head().bell.sleepers; }
  bool poll(Share& share);
  // Leaves the previous table in its place.
  static void adopt(Share& share, PollTable& table);
  static void arm(const Share& share);

 private:
  bool poll_link(const PollTable::Link& link);

  const Fd control_fd_;
  const ControlArea control_;
  const Fd news_fd_;
  std::vector<Share> shares_;
};

}  // namespace afdlink
