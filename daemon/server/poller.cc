#include "afdlink/daemon/server/poller.h"

#include <sys/epoll.h>

#include <algorithm>

namespace afdlink {
namespace {

// Routes what arrives on a link to that link's mirrors.
class Arrivals final : public Receiver {
 public:
  explicit Arrivals(const PollTable::Link& link) : link_(link) {}

  const Region* target(uint64_t name) override {
    const PollTable::Incoming* incoming = find(name);
    return incoming == nullptr ? nullptr : &incoming->mirror->region();
  }

  void on_header(std::span<const std::byte> header) override {
    Notice notice;
    if (header.size() < sizeof notice) return;
    std::memcpy(&notice, header.data(), sizeof notice);
    if (const PollTable::Incoming* incoming = find(notice.mirror)) {
      news = incoming->mirror->receive(notice, header.subspan(sizeof notice), incoming->readers) || news;
    }
  }

  bool news = false;

 private:
  const PollTable::Incoming* find(uint64_t id) const {
    const auto found = std::ranges::lower_bound(link_.mirrors, id, {}, [](auto& entry) { return entry.mirror->id(); });
    return found != link_.mirrors.end() && found->mirror->id() == id ? &*found : nullptr;
  }

  const PollTable::Link& link_;
};

template <typename Entry>
void make_due(Entry& entry, std::vector<Entry*>& due) {
  if (!std::exchange(entry.due, true)) due.push_back(&entry);
}

bool has_failed(const PollTable::Link& link) { return link.data->failed.load(std::memory_order_relaxed); }

}  // namespace

// ---- Agenda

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

bool Agenda::visit_feeds(const auto& visit) {
  for (Writer& writer : writers_) {
    const uint64_t publications = writer.publications->load();
    if (publications == writer.scanned) continue;
    writer.scanned = publications;
    scan(writer);
  }
  bool progress = false;
  std::erase_if(due_feeds_, [&](FeedEntry* feed) {
    const PollTable::Link& link = *feed->link->link;
    if (has_failed(link)) return true;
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
  std::array<epoll_event, 16> events;  // The rest come first the next time.
  const int ready = watched_ == 0 ? 0 : ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < ready; ++i) make_due(*static_cast<LinkEntry*>(events[i].data.ptr), due_links_);
  bool progress = false;
  std::erase_if(due_links_, [&](LinkEntry* entry) {
    if (has_failed(*entry->link)) return true;
    progress = visit(*entry->link) || progress;
    entry->due = !entry->watched || !entry->link->data->connection->idle();
    return !entry->due;
  });
  return progress;
}

// ---- Poller

Poller::Poller(int count)
    : control_fd_(ControlArea::create({})),
      control_(control_fd_.get(), {}, Access::kWrite),
      news_fd_(create_eventfd()),
      shares_(count) {
  forbid_new_writers(control_fd_.get());  // Every user's ranks get it.
}

Traffic Poller::traffic() const {
  Traffic sum;
  for (const Share& share : shares_) {
    sum.transfers += share.traffic.transfers;
    sum.ranges += share.traffic.ranges;
    sum.bytes += share.traffic.bytes;
  }
  return sum;
}

bool Poller::poll(Share& share) {
  const bool sent = share.agenda.visit_feeds([&](const PollTable::Link& link, const PollTable::Outgoing& outgoing) {
    return outgoing.feed->pump(outgoing.order, *link.data->connection, share.traffic);
  });
  return share.agenda.visit_links([this](const PollTable::Link& link) { return poll_link(link); }) || sent;
}

bool Poller::poll_link(const PollTable::Link& link) {
  Connection& connection = *link.data->connection;
  Arrivals arrivals(link);
  const bool progress = connection.poll(arrivals);

  const bool failed = connection.failed();
  if (failed) link.data->failed.store(true);
  if (failed || arrivals.news) signal_eventfd(news_fd_.get());
  return progress;
}

void Poller::adopt(Share& share, PollTable& table) {
  std::swap(share.table, table);
  share.agenda.follow(share.table);
  for (const PollTable::Link& link : share.table.links) {
    for (const auto& [mirror, readers] : link.mirrors) mirror->admit(readers);
    for (const auto& [feed, order] : link.feeds) {
      // The reply block is about to be rewritten for the successor, and the old reader may only be frozen.
      if (link.data->failed.load() || !order.reader_replaced || !feed->is_writing(*link.data->connection)) continue;
      link.data->connection->fail("a reply was still on its way to a rank that has been replaced");
      link.data->failed.store(true);
    }
  }
}

void Poller::arm(const Share& share) {
  for (const PollTable::Link& link : share.table.links) {
    if (!has_failed(link)) link.data->connection->arm();
  }
}

}  // namespace afdlink
