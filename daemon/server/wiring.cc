#include "afdlink/daemon/server/wiring.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "afdlink/base/bits.h"

namespace afdlink {
namespace {

constexpr Nanos kRetryAfter = 1s;
// Faulting in many large mirrors at once would hold up heartbeats, and make this node look silent.
constexpr Nanos kCreationBudget = 100ms;

// The FFN ranks that share device mirrors with `reader` and can be asked for memory, in rank order.
std::vector<LocalRank*> keepers_for(LocalRank& reader, const LocalRanks& granted) {
  const Claim& own = reader.claim();
  if (own.role == Role::kAttention) return {&reader};
  std::vector<LocalRank*> keepers;
  for (const auto& rank : granted) {
    const Claim& claim = rank->claim();
    if (reader.gpu_direct() && rank->gpu_direct() && !rank->silent && claim.role == own.role &&
        claim.group.name == own.group.name && claim.memory.domain == own.memory.domain) {
      keepers.push_back(rank.get());
    }
  }
  std::ranges::sort(keepers, {}, [](const LocalRank* rank) { return rank->claim().rank; });
  return keepers;
}

// Null unless the member that sums the writer's replies to this reader is here, and fit to.
std::shared_ptr<const LocalRank> summer_for(const Claim& writer, int reader, const LocalRanks& granted) {
  const uint64_t fellows = fellows_of(writer.group, writer.role, writer.rank);
  const uint64_t index = fellows == 0 ? 0 : fellows & summer_of(fellows | bit(writer.rank), reader);
  const auto summer = index == 0 ? nullptr : find_ffn(granted, writer.group.name, std::countr_zero(index));
  return summer && !summer->silent && summer->claim().memory.reads_in_place(writer.memory) ? summer : nullptr;
}

}  // namespace

std::shared_ptr<const LocalRank> find_ffn(const LocalRanks& ranks, const std::string& group, int index) {
  const auto found = std::ranges::find_if(ranks, [&](const auto& rank) {
    const Claim& claim = rank->claim();
    return claim.role == Role::kFfn && claim.rank == index && claim.group.name == group;
  });
  return found == ranks.end() ? nullptr : *found;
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
    for (uint32_t connection = 0; connection < link->paths().size(); ++connection)
      table.links.push_back(table_entry(*link, connection));
    for (const auto& [mirror, entry] : link->orders()) {
      for (const auto& rank : {entry.order.writer, entry.order.summer}) {
        if (rank && rank->claim().memory.on_gpu()) table.longest_sleep = kGpuSleep;
      }
    }
  }
  // This destroys the connections of dropped links. Only then may a new link be asked to write the same mirrors.
  poller_.install(std::move(table));
  for (Link* link : links) send_offers(*link);
}

std::map<Wiring::Key, Wiring::Wanted> Wiring::wanted_mirrors(const LocalRanks& granted) const {
  std::map<Key, Wanted> wanted;
  for (const auto& reader : granted) {
    const std::vector<LocalRank*> keepers = keepers_for(*reader, granted);
    for (const Holder& writer : roster_.holders(reader->claim().group.name, other(reader->claim().role))) {
      if (roster_.reads_in_place(reader->claim().memory, writer)) continue;
      // Dealing the senders out spreads their traffic over the GPUs' NICs.
      LocalRank* keeper = keepers.empty() ? nullptr : keepers[writer.rank % keepers.size()];
      Wanted& mirror = wanted[{writer.node, writer.incarnation, keeper != nullptr ? keeper->claim().incarnation : 0}];
      mirror.readers.push_back(reader);
      mirror.keeper = keeper;
      mirror.writer_rank = writer.rank;
    }
  }
  return wanted;
}

void Wiring::create_mirror(const Key& key, const Wanted& wanted) {
  const Link* link = links_.find_up(std::get<0>(key));
  if (link == nullptr) return;
  Transport& transport = link->transport();
  attempt(std::get<1>(key), [&] {
    std::optional<DeviceMemory> device;
    if (wanted.keeper != nullptr && wanted.keeper->gpu_direct()) {
      device = wanted.keeper->take_mirror_memory();
      if (!device) return;
    }
    const Claim& reader = wanted.readers.front()->claim();
    RailMask near = 0;
    for (const auto& rank : wanted.readers) {
      if (wanted.keeper == nullptr || wanted.keeper == rank.get()) near |= transport.nearest(rank->locality());
    }
    auto mirror = std::make_shared<Mirror>(transport, near, reader.group, other(reader.role), std::move(device));
    mirrors_[key] = {std::move(mirror), &transport, near, wanted.writer_rank};
  });
}

// The writers are dealt to those connections that have a rail near the mirror, or else to all.
uint32_t Wiring::connection_of(const Entry& entry, const Link& link) {
  std::vector<uint32_t> near;
  for (uint32_t i = 0; i < link.paths().size(); ++i) {
    if ((link.paths()[i].data->connection->rails() & entry.near) != 0) near.push_back(i);
  }
  return near.empty() ? entry.writer_rank % link.paths().size() : near[entry.writer_rank % near.size()];
}

void Wiring::update_mirrors(const LocalRanks& granted) {
  std::map<Key, Wanted> wanted = wanted_mirrors(granted);
  for (auto entry = mirrors_.begin(); entry != mirrors_.end();) {
    const auto current = entry++;
    const Link* link = links_.find_up(std::get<0>(current->first));
    const bool out_of_reach = link != nullptr && &link->transport() != current->second.transport;
    if (!wanted.contains(current->first) || out_of_reach) retiring_.insert(mirrors_.extract(current));
  }
  std::erase_if(retiring_, [&](const auto& entry) {
    const Link* link = links_.find_up(std::get<0>(entry.first));
    return link == nullptr || link->id() != entry.second.offered_on || entry.second.mirror->retired();
  });

  const Nanos out_of_time = now() + kCreationBudget;
  for (auto& [key, want] : wanted) {
    if (!mirrors_.contains(key)) {
      if (now() > out_of_time) {
        unfinished_ = true;
        continue;
      }
      create_mirror(key, want);
      if (!mirrors_.contains(key)) continue;
    }
    MirrorReaders& current = mirrors_[key].readers;
    if (current.ranks != want.readers) current = {current.epoch + 1, std::move(want.readers)};
  }
}

void Wiring::update_feeds(Link& link, const LocalRanks& granted, const LocalRanks& departed) {
  std::erase_if(link.orders(), [](const auto& entry) { return entry.second.feed->retired(); });
  for (auto& [mirror, entry] : link.orders()) {
    FeedOrder& order = entry.order;
    unfinished_ = unfinished_ || order.ending == Notice::Type::kRetired;
    order.reader_replaced = order.writer && is_reader_replaced(*order.writer, order.offer);
    order.summer = nullptr;
    if (order.ending) continue;
    const auto present = find_rank(granted, order.offer.writer);
    const auto writer = present ? present : find_rank(departed, order.offer.writer);
    if (!writer) continue;
    const bool valid =
        order.offer.reply_reader >= 0 && order.offer.reply_reader < writer->claim().group.attention_ranks;
    if (!order.writer && valid &&
        attempt(order.offer.writer, [&] { order.outbox = writer->register_outbox(link.transport()); })) {
      order.writer = writer;
      order.reader_replaced = is_reader_replaced(*writer, order.offer);
    }
    if (present && valid) order.summer = summer_for(writer->claim(), order.offer.reply_reader, granted);
    if (!present) order.ending = Notice::Type::kWriterLost;
  }
}

bool Wiring::is_reader_replaced(const LocalRank& writer, const MirrorOffer& offer) const {
  if (writer.claim().role != Role::kFfn) return false;
  const Holder* reader = roster_.holder(writer.claim().group.name, Role::kAttention, offer.reply_reader);
  return reader != nullptr && reader->incarnation != offer.reply_incarnation;
}

PollTable::Link Wiring::table_entry(Link& link, uint32_t connection) const {
  const std::shared_ptr<DataConnection>& data = link.paths()[connection].data;
  PollTable::Link entry{.poller = std::countr_zero(data->connection->rails()) % poller_.count(), .data = data};
  for (const auto& [mirror, order] : link.orders()) {
    if (order.order.offer.connection == connection) entry.feeds.push_back({order.feed, order.order});
  }
  const auto add_mirrors = [&](const auto& mirrors) {
    for (const auto& [key, known] : mirrors) {
      if (std::get<0>(key) == link.peer() && connection_of(known, link) == connection)
        entry.mirrors.push_back({known.mirror, known.readers});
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
    MirrorOffer offer{.mirror = entry.mirror->id(),
                      .epoch = entry.readers.epoch,
                      .writer = std::get<1>(key),
                      .key = entry.mirror->region().key(),
                      .connection = connection_of(entry, link)};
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
    ++retries_;
    failures_[incarnation] = {fmt::format("on node '{}': {}", roster_.own_node(), error.what()), now() + kRetryAfter};
    return false;
  }
}

Wiring::Source Wiring::source(const LocalRank& reader, const std::string& node, uint64_t writer) const {
  // A mirror is handed out only while it is being polled, and so has admitted this reader.
  if (links_.find_up(node) == nullptr) return {nullptr, links_.why_down(node)};
  const auto end = mirrors_.upper_bound({node, writer, UINT64_MAX});
  for (auto entry = mirrors_.lower_bound({node, writer, 0}); entry != end; ++entry) {
    const auto& [mirror, readers] = std::tie(entry->second.mirror, entry->second.readers.ranks);
    if (std::ranges::any_of(readers, [&](const auto& rank) { return rank.get() == &reader; })) return {mirror.get()};
  }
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
