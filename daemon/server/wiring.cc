#include "afdlink/daemon/server/wiring.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "afdlink/base/bits.h"

namespace afdlink {
namespace {

constexpr Nanos kRetryAfter = 1s;
// Faulting in many large mirrors at once would hold up heartbeats, and make this node look silent.
constexpr Nanos kCreationBudget = 100ms;

}  // namespace

Wiring::Key Wiring::key_of(const LocalRank& reader, const std::string& node, uint64_t writer) {
  return {node, writer, reader.claim().role == Role::kAttention ? reader.claim().incarnation : 0};
}

std::vector<uint64_t> Wiring::lost_writers() const {
  std::vector<uint64_t> lost;
  for (const auto& [key, entry] : mirrors_) {
    if (entry.mirror->writer_lost()) lost.push_back(std::get<1>(key));
  }
  return lost;
}

void Wiring::update(const LocalRanks& granted, const LocalRanks& departed) {
  std::erase_if(failures_, [](const auto& entry) { return now() >= entry.second.retry_at; });
  unfinished_ = false;
  update_mirrors(granted);
  const std::vector<Link*> links = links_.all_up();
  PollTable table;
  for (Link* link : links) {
    update_feeds(*link, granted, departed);
    table.links.push_back(table_entry(*link));
  }
  // This destroys the connections of dropped links. Only then may a new link be asked to write the same mirrors.
  poller_.install(std::move(table));
  for (Link* link : links) send_offers(*link);
}

void Wiring::update_mirrors(const LocalRanks& granted) {
  std::map<Key, std::vector<std::shared_ptr<const LocalRank>>> wanted;
  for (const auto& reader : granted) {
    for (const Holder& writer : roster_.holders(reader->claim().group.name, other(reader->claim().role))) {
      if (writer.node != roster_.own_node()) wanted[key_of(*reader, writer.node, writer.incarnation)].push_back(reader);
    }
  }
  for (auto entry = mirrors_.begin(); entry != mirrors_.end();) {
    const auto current = entry++;
    if (!wanted.contains(current->first)) retiring_.insert(mirrors_.extract(current));
  }
  std::erase_if(retiring_, [&](const auto& entry) {
    const Link* link = links_.find_up(std::get<0>(entry.first));
    return link == nullptr || link->id() != entry.second.offered_on || entry.second.mirror->retired();
  });

  const Nanos out_of_time = now() + kCreationBudget;
  for (auto& [key, readers] : wanted) {
    if (!mirrors_.contains(key)) {
      if (now() > out_of_time) {
        unfinished_ = true;
        continue;
      }
      const Claim& reader = readers.front()->claim();
      std::shared_ptr<Mirror> mirror;
      const auto create = [&] { mirror = std::make_shared<Mirror>(transport_, reader.group, other(reader.role)); };
      if (links_.find_up(std::get<0>(key)) == nullptr || !attempt(std::get<1>(key), create)) continue;
      mirrors_[key].mirror = mirror;
    }
    MirrorReaders& current = mirrors_[key].readers;
    if (current.ranks != readers) current = {current.epoch + 1, std::move(readers)};
  }
}

void Wiring::update_feeds(Link& link, const LocalRanks& granted, const LocalRanks& departed) {
  std::erase_if(link.orders(), [](const auto& entry) { return entry.second.feed->retired(); });
  for (auto& [mirror, entry] : link.orders()) {
    FeedOrder& order = entry.order;
    unfinished_ = unfinished_ || order.ending == Notice::Type::kRetired;
    order.reader_replaced = order.writer && is_reader_replaced(*order.writer, order.offer);
    if (order.ending) continue;
    const auto present = find_rank(granted, order.offer.writer);
    const auto writer = present ? present : find_rank(departed, order.offer.writer);
    if (!writer) continue;
    const bool valid =
        order.offer.reply_reader >= 0 && order.offer.reply_reader < writer->claim().group.attention_ranks;
    if (!order.writer && valid && attempt(order.offer.writer, [&] { writer->register_outbox(transport_); })) {
      order.writer = writer;
      order.reader_replaced = is_reader_replaced(*writer, order.offer);
    }
    if (!present) order.ending = Notice::Type::kWriterLost;
  }
}

bool Wiring::is_reader_replaced(const LocalRank& writer, const MirrorOffer& offer) const {
  const auto is_successor = [&](const Holder& holder) {
    return holder.rank == offer.reply_reader && holder.incarnation != offer.reply_incarnation;
  };
  return writer.claim().role == Role::kFfn &&
         std::ranges::any_of(roster_.holders(writer.claim().group.name, Role::kAttention), is_successor);
}

PollTable::Link Wiring::table_entry(Link& link) const {
  PollTable::Link entry{.data = link.data()};
  for (const auto& [mirror, order] : link.orders()) entry.feeds.push_back({order.feed, order.order});
  const auto add_mirrors = [&](const auto& mirrors) {
    for (const auto& [key, known] : mirrors) {
      if (std::get<0>(key) == link.peer()) entry.mirrors.push_back({known.mirror, known.readers});
    }
  };
  add_mirrors(mirrors_);
  add_mirrors(retiring_);
  std::ranges::sort(entry.mirrors, {}, [](const PollTable::Incoming& incoming) { return incoming.mirror->id(); });
  return entry;
}

void Wiring::send_offers(Link& link) {
  for (auto& [key, entry] : retiring_) {
    if (entry.offered_on == link.id() && !std::exchange(entry.withdrawn, true)) {
      link.send(MirrorWithdrawal{entry.mirror->id()});
    }
  }
  for (auto& [key, entry] : mirrors_) {
    if (std::get<0>(key) != link.peer()) continue;
    if (entry.offered_on == link.id() && entry.offered_epoch == entry.readers.epoch) continue;
    entry.offered_on = link.id();
    entry.offered_epoch = entry.readers.epoch;
    const RegionKey region = entry.mirror->region().key();
    MirrorOffer offer{.mirror = entry.mirror->id(),
                      .epoch = entry.readers.epoch,
                      .writer = std::get<1>(key),
                      .address = region.address,
                      .key = region.key};
    for (const auto& reader : entry.readers.ranks) {
      if (reader->claim().role == Role::kFfn) {
        offer.readers |= bit(reader->claim().rank);
      } else {
        offer.reply_reader = reader->claim().rank;
        offer.reply_incarnation = reader->claim().incarnation;
      }
    }
    link.send(offer);
  }
}

bool Wiring::attempt(uint64_t incarnation, const std::function<void()>& step) {
  if (failures_.contains(incarnation)) return false;
  try {
    step();
    return true;
  } catch (const Error& error) {
    spdlog::error("{}", error.what());
    failures_[incarnation] = {fmt::format("on node '{}': {}", roster_.own_node(), error.what()), now() + kRetryAfter};
    return false;
  }
}

Wiring::Source Wiring::source(const LocalRank& reader, const std::string& node, uint64_t writer) const {
  // A mirror is handed out only while it is being polled, and so has admitted this reader.
  if (links_.find_up(node) == nullptr) return {nullptr, links_.why_down(node)};
  if (const auto found = mirrors_.find(key_of(reader, node, writer)); found != mirrors_.end())
    return {found->second.mirror.get()};
  const auto failure = failures_.find(writer);
  return {nullptr, failure == failures_.end() ? "" : failure->second.reason};
}

std::string Wiring::trouble_sending(const LocalRank& writer) const {
  const auto failure = failures_.find(writer.claim().incarnation);
  return failure == failures_.end() ? "" : failure->second.reason;
}

bool Wiring::unsettled() const {
  return unfinished_ ||
         std::ranges::any_of(failures_, [](const auto& entry) { return now() >= entry.second.retry_at; });
}

}  // namespace afdlink
