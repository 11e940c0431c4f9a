// The server's data thread. It works from a table that the control thread builds, and owns nothing that it must free.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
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
};

class Poller {
 public:
  explicit Poller(const std::vector<int>& cpus);
  ~Poller();

  // Returns once the poller has let go of the previous table, which is then destroyed on the calling thread.
  void install(PollTable table);

  // What a rank needs to wake the poller.
  int control_fd() const { return control_fd_.get(); }
  int eventfd() const { return eventfd_.get(); }
  // Signalled when a connection fails or a mirror ends.
  int news_fd() const { return news_fd_.get(); }

  Traffic traffic() const { return {traffic_.transfers.load(), traffic_.ranges.load(), traffic_.bytes.load()}; }

 private:
  void run();
  bool poll();
  bool poll_link(const PollTable::Link& link);
  void adopt_table();

  const Fd control_fd_;
  const ControlArea control_;
  const Fd eventfd_;
  const Fd news_fd_;
  Sleeper sleeper_;
  TrafficCounters traffic_;
  PollTable table_;

  std::mutex mutex_;  // The poller takes it only to swap tables.
  std::condition_variable adopted_;
  std::atomic<PollTable*> next_table_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace afdlink
