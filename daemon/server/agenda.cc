#include "afdlink/daemon/server/agenda.h"

#include <sys/epoll.h>

#include <algorithm>

namespace afdlink {

Agenda::Agenda() : epoll_(checked(::epoll_create1(EPOLL_CLOEXEC), "create an epoll instance")) {}

void Agenda::follow(const PollTable& table) {
  for (const LinkEntry& old : links_) {
    if (old.watched) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, old.link->data->connection->wake_fd(), nullptr);
  }
  watched_ = 0;
  links_.clear(), feeds_.clear(), writers_.clear(), due_links_.clear(), due_feeds_.clear();
  for (const PollTable::Link& link : table.links) links_.push_back({&link});
  for (LinkEntry& entry : links_) {
    make_due(entry, due_links_);
    for (const PollTable::Outgoing& outgoing : entry.link->feeds) feeds_.push_back({&entry, &outgoing});
    // A lone socket is quicker to read than to ask about.
    const Connection& connection = *entry.link->data->connection;
    epoll_event event{.events = EPOLLIN, .data = {.ptr = &entry}};
    entry.watched = links_.size() > 1 && connection.follows_wake_fd() &&
                    ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, connection.wake_fd(), &event) == 0;
    watched_ += entry.watched;
  }
  for (FeedEntry& feed : feeds_) {
    make_due(feed, due_feeds_);
    const FeedOrder& order = feed.outgoing->order;
    if (order.writer) watch(*order.writer, feed);
    if (order.writer && order.summer) watch(*order.summer, feed);
  }
}

void Agenda::watch(const LocalRank& writer, FeedEntry& feed) {
  const std::atomic<uint64_t>* publications = &writer.control().head().publications;
  auto known = std::ranges::find(writers_, publications, &Writer::publications);
  if (known == writers_.end()) known = writers_.insert(known, {publications, publications->load() - 1});
  const Claim& claim = writer.claim();
  const uint64_t first = first_block(claim.group, claim.role, feed.outgoing->order.offer.reply_reader);
  for (int stage = 0; stage < claim.group.stages; ++stage)
    known->blocks.push_back({&writer.control().slot(first + stage), &feed});
}

// A header changes before it is counted, and a feed looks only if the count has changed. So a new version that shows up
// early, under another block's count, makes its feed due under the next count too.
void Agenda::scan(Writer& writer) {
  for (Block& block : writer.blocks) {
    const uint64_t version = block.slot->version();
    if (version == block.settled) continue;
    block.settled = std::exchange(block.seen, version);
    make_due(*block.feed, due_feeds_);
  }
}

void Agenda::ask_sockets() {
  std::array<epoll_event, 16> events;  // The rest come first the next time.
  const int ready = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < ready; ++i) make_due(*static_cast<LinkEntry*>(events[i].data.ptr), due_links_);
}

}  // namespace afdlink
