// The sending half of a mirror: it watches a local rank's blocks and writes what is new over a link.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "afdlink/daemon/server/local_rank.h"
#include "afdlink/daemon/server/notice.h"

namespace afdlink {

// Written by the poller, read by anyone.
struct TrafficCounters {
  std::atomic<uint64_t> transfers = 0;
  std::atomic<uint64_t> ranges = 0;
  std::atomic<uint64_t> bytes = 0;
  std::atomic<uint64_t> deferrals = 0;
};

// What the control thread wants of a feed.
struct FeedOrder {
  MirrorOffer offer;
  std::shared_ptr<const LocalRank> writer;  // Null while it is not attached here.
  std::shared_ptr<const LocalRank> summer;  // The fellow whose sums may stand for the writer's replies.
  const Region* outbox = nullptr;           // The writer's.
  bool reader_replaced = false;             // Another incarnation holds the attention rank that these replies are for.
  std::optional<Notice::Type> ending;       // To send once nothing else is left.
};

// The parts of a routed request that `readers` need: the routes, and their rows in a few long runs. Returns how many.
size_t routed_ranges(const RoutedLayout& layout, std::span<const uint64_t> row_readers, uint64_t readers,
                     std::span<Range, kMaxRanges> ranges);

class Feed {
 public:
  // On the poller. Returns whether it did anything.
  bool pump(const FeedOrder& order, Connection& connection, TrafficCounters& traffic);

  bool is_writing(const Connection& connection) const { return connection.writes_finished() < last_write_; }

  // The mirror's owner has been told that it is retired, and no write still reads the writer's memory.
  bool retired() const { return retired_.load(); }

 private:
  enum class Sent : uint8_t { kNothingNew, kYes, kLater };

  bool send_new_blocks(const FeedOrder& order, Connection& connection, TrafficCounters& traffic);
  Sent send_block(const FeedOrder& order, int stage, Connection& connection, TrafficCounters& traffic);

  std::optional<uint32_t> epoch_;
  // The writer's count, and the summer's incarnation and count, if all that they call for has been sent.
  std::optional<std::array<uint64_t, 3>> publications_;
  std::array<uint64_t, kMaxStages> sent_versions_{};
  std::array<uint64_t, kMaxStages> last_writes_{};
  std::array<bool, kMaxStages> deferred_{};
  std::optional<Notice::Type> ended_with_;
  uint64_t last_write_ = 0;
  std::atomic<bool> retired_ = false;
};

}  // namespace afdlink
