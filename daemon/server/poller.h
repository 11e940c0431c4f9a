// The server's data path. It works from a table that the control thread builds, and owns nothing that it must free.
#pragma once

#include <atomic>
#include <vector>

#include "afdlink/daemon/server/feed.h"
#include "afdlink/daemon/server/mirror.h"

namespace afdlink {

// One of a link's data connections. Only its poller calls it, once it has been in a table.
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
    int poller = 0;
    std::vector<Outgoing> feeds;
    std::vector<Incoming> mirrors;         // Sorted by id.
    std::shared_ptr<DataConnection> data;  // Destroyed ahead of the memory that it uses.
  };

  std::vector<Link> links;
  Nanos longest_sleep = kMaxSleep;
};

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
    TrafficCounters traffic;
  };

  Share& share(int poller) { return shares_[poller]; }
  std::atomic<uint32_t>& sleepers() const { return control_.head().bell.sleepers; }
  bool poll(Share& share);
  // Leaves the previous table in its place.
  static void adopt(Share& share, PollTable& table);
  static void arm(const Share& share);

 private:
  bool poll_link(const PollTable::Link& link, TrafficCounters& traffic);

  const Fd control_fd_;
  const ControlArea control_;
  const Fd news_fd_;
  std::vector<Share> shares_;
};

}  // namespace afdlink
