#pragma once

#include "afdlink/daemon/server/poll_table.h"

namespace afdlink {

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

  template <typename Entry>
  static void make_due(Entry& entry, std::vector<Entry*>& due) {
    if (!std::exchange(entry.due, true)) due.push_back(&entry);
  }
  void ask_sockets();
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

bool Agenda::visit_feeds(const auto& visit) {
  for (Writer& writer : writers_) {
    const uint64_t publications = writer.publications->load();
    if (std::exchange(writer.scanned, publications) != publications) scan(writer);
  }
  bool progress = false;
  std::erase_if(due_feeds_, [&](FeedEntry* feed) {
    const PollTable::Link& link = *feed->link->link;
    if (link.failed()) return true;
    const bool sent = visit(link, *feed->outgoing);
    // The feed may be waiting for room, or for a write to finish.
    const bool busy = !link.data->connection->idle() || link.data->connection->failed();
    if (busy) make_due(*feed->link, due_links_);
    progress = progress || sent;
    feed->due = sent || busy;
    return !feed->due;
  });
  return progress;
}

bool Agenda::visit_links(const auto& visit) {
  if (watched_ != 0) ask_sockets();
  bool progress = false;
  std::erase_if(due_links_, [&](LinkEntry* entry) {
    if (entry->link->failed()) return true;
    progress = visit(*entry->link) || progress;
    entry->due = !entry->watched || !entry->link->data->connection->idle();
    return !entry->due;
  });
  return progress;
}

}  // namespace afdlink
