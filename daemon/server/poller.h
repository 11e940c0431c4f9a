// The server's data path. It works from a table that the control thread builds, and owns nothing that it must free.
#pragma once

#include <atomic>
#include <vector>

#include "afdlink/daemon/server/feed.h"
#include "afdlink/daemon/server/mirror.h"

namespace afdlink {

// A link's data connection. Only the poller calls it, once it has been in a table.
struct DataConnection {
  std::unique_ptr<Connection> connection;
  std::atomic<bool> failed = false;  // Once set, the poller leaves the connection alone.
};

struct PollTable {
  struct Outgoing {
    std::shared_ptr<Feed> feed;
    FeedOrder order;
  };
  struct Incoming {
    std::shared_ptr<Mirror> mirror;
    MirrorReaders readers;
  };
  struct Link {
    std::vector<Outgoing> feeds;
    std::vector<Incoming> mirrors;         // Sorted by id.
    std::shared_ptr<DataConnection> data;  // Destroyed ahead of the memory that it uses.
  };

  std::vector<Link> links;
  Nanos longest_sleep = kMaxSleep;
};

// By itself it has no thread: whoever calls `poll` also calls `install`. PollerThread separates the two.
class Poller {
 public:
  Poller();
  virtual ~Poller() = default;

  // Returns once the previous table is no longer polled. That one is destroyed on the calling thread.
  virtual void install(PollTable table) { adopt(table); }
  // Returns whether anything happened.
  bool poll();

  // A rank wakes the poller with an eventfd of its own, if this control area counts a sleeper.
  int control_fd() const { return control_fd_.get(); }
  virtual Fd add_doorbell() { return create_eventfd(); }
  virtual void remove_doorbell(const Fd& /*doorbell*/) {}
  // Signalled when a connection fails or a mirror ends.
  int news_fd() const { return news_fd_.get(); }

  Traffic traffic() const { return {traffic_.transfers.load(), traffic_.ranges.load(), traffic_.bytes.load()}; }

 protected:
  const PollTable& table() const { return table_; }
  std::atomic<uint32_t>& sleepers() const { return control_.head().bell.sleepers; }
  // Leaves the previous table in its place.
  void adopt(PollTable& table);
  void arm();

 private:
  bool poll_link(const PollTable::Link& link);

  const Fd control_fd_;
  const ControlArea control_;
  const Fd news_fd_;
  TrafficCounters traffic_;
  PollTable table_;
};

}  // namespace afdlink
