// What the control thread hands a poller.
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

    bool failed() const { return data->failed.load(std::memory_order_relaxed); }
  };

  std::vector<Link> links;
  Nanos longest_sleep = kMaxSleep;
};

}  // namespace afdlink
