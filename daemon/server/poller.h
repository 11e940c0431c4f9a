// The server's data path. It works from a table that the control thread builds, and allocates only when it gets a new
// one.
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

// Which of a table's feeds and links need a visit, so that a poll costs little however many there are. An idle one
// reads a word for each local rank that is fed from, and makes at most one system call for all of its sockets.
class Agenda {
 public:
  Agenda();

  // Everything in the table is due once. The previous table must still exist.
  void follow(const PollTable& table);

  // Calls `visit(link, outgoing)` for each feed that may have something to send. That returns whether it sent.
  bool visit_feeds(const auto& visit);
  // The same for each link whose connection may have something to do.
  bool visit_links(const auto& visit);

 private:
  struct LinkEntry {
    const PollTable::Link* link;
    bool watched = false;  // By `epoll_`. Otherwise it is always due.
    bool due = false;
  };
  struct FeedEntry {
    LinkEntry* link;
    const PollTable::Outgoing* outgoing;
    bool due = false;
  };
  struct Block {
    const HeaderSlot* slot;
    FeedEntry* feed;
    uint64_t seen = 0;
    uint64_t settled = 0;  // A version that two scans in a row have seen.
  };
  struct Writer {
    const std::atomic<uint64_t>* publications;
    uint64_t scanned = 0;
    std::vector<Block> blocks;
  };

  void watch(const LocalRank& writer, FeedEntry& feed);
  void scan(Writer& writer);

  const Fd epoll_;
  int watched_ = 0;
  std::vector<LinkEntry> links_;
  std::vector<FeedEntry> feeds_;
  std::vector<Writer> writers_;
  std::vector<LinkEntry*> due_links_;
  std::vector<FeedEntry*> due_feeds_;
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
