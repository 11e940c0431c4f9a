// Decides which mirrors and feeds exist, from the roster, the local ranks and the links as they are now. It can run
// after any event: what is missing is made, and what is no longer wanted is wound down.
#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "afdlink/daemon/server/links.h"

namespace afdlink {

// Null if there is none.
std::shared_ptr<const LocalRank> find_ffn(const LocalRanks& ranks, const std::string& group, int index);

class Wiring {
 public:
  // Where a local rank finds a rank in another domain.
  struct Source {
    const Mirror* mirror = nullptr;
    std::string trouble;
  };

  Wiring(Poller& poller, Links& links, const Roster& roster) : poller_(poller), links_(links), roster_(roster) {}

  // The incarnations whose servers have reported them lost.
  std::vector<uint64_t> lost_writers() const;

  // `departed` ranks have left, but what they last published is still sent.
  void update(const LocalRanks& granted, const LocalRanks& departed);

  Source source(const LocalRank& reader, const std::string& node, uint64_t writer) const;
  std::string trouble_sending(const LocalRank& writer) const;
  // Something is waiting to be freed or tried again, so `update` is worth calling without any other event.
  bool unsettled() const;
  uint64_t retries() const { return retries_; }

 private:
  // The writer's node and incarnation, and the incarnation of the mirror's keeper: the one reader of replies, the
  // reader on whose device a mirror of requests lies, or zero for one in host memory.
  using Key = std::tuple<std::string, uint64_t, uint64_t>;
  struct Wanted {
    std::vector<std::shared_ptr<const LocalRank>> readers;
    LocalRank* keeper = nullptr;
    int writer_rank = 0;
  };

  struct Entry {
    std::shared_ptr<Mirror> mirror;
    const Transport* transport = nullptr;  // That it is registered with.
    RailMask near = 0;                     // Its readers.
    int writer_rank = 0;
    MirrorReaders readers;
    uint64_t offered_on = 0;  // A link's id.
    uint32_t offered_epoch = 0;
    bool withdrawn = false;
  };
  struct Failure {
    std::string reason;
    Nanos retry_at;
  };

  std::map<Key, Wanted> wanted_mirrors(const LocalRanks& granted) const;
  void create_mirror(const Key& key, const Wanted& wanted);
  static uint32_t connection_of(const Entry& entry, const Link& link);
  void update_mirrors(const LocalRanks& granted);
  void update_feeds(Link& link, const LocalRanks& granted, const LocalRanks& departed);
  bool is_reader_replaced(const LocalRank& writer, const MirrorOffer& offer) const;
  PollTable::Link table_entry(Link& link, uint32_t connection) const;
  void send_offers(Link& link);
  // Runs `step` unless it failed a moment ago, and remembers a failure under `incarnation`.
  bool attempt(uint64_t incarnation, const std::function<void()>& step);

  Poller& poller_;
  Links& links_;
  const Roster& roster_;
  std::map<Key, Entry> mirrors_;
  std::multimap<Key, Entry> retiring_;    // Until their feeders confirm that nothing more will land.
  std::map<uint64_t, Failure> failures_;  // By the writer whose mirror or outbox could not be set up.
  uint64_t retries_ = 0;
  bool unfinished_ = false;  // A mirror is yet to be made, or a feed to be freed.
};

}  // namespace afdlink
