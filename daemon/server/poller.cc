#include "afdlink/daemon/server/poller.h"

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

}  // namespace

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
    sum.deferrals += share.traffic.deferrals;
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
      if (link.failed() || !order.reader_replaced || !feed->is_writing(*link.data->connection)) continue;
      link.data->connection->fail("a reply was still on its way to a rank that has been replaced");
      link.data->failed.store(true);
    }
  }
}

void Poller::arm(const Share& share) {
  for (const PollTable::Link& link : share.table.links) {
    if (!link.failed()) link.data->connection->arm();
  }
}

}  // namespace afdlink
