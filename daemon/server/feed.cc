#include "afdlink/daemon/server/feed.h"

#include "afdlink/base/bits.h"

namespace afdlink {
namespace {

// Sending this many unneeded bytes costs about as much as one more work request.
constexpr uint64_t kMergedGap = 16 << 10;

void add(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

// Whether the summer has answered the same request without this reply.
bool is_declined(const Header& offered, const LocalRank& summer, uint64_t block) {
  Header sum;
  return summer.control().slot(block).read(sum) != 0 && sum.sequence == offered.sequence &&
         sum.incarnation == offered.incarnation && (sum.ranks & offered.ranks) == 0;
}

}  // namespace

size_t routed_ranges(const RoutedLayout& layout, std::span<const uint64_t> row_readers, uint64_t readers,
                     std::span<Range, kMaxRanges> ranges) {
  const uint64_t tokens = row_readers.size();
  if (tokens == 0) return 0;
  const uint64_t first_row = layout.rows_offset(tokens);
  const uint64_t stride = layout.row_stride();
  for (uint64_t gap = kMergedGap;; gap *= 2) {
    size_t count = 0;
    uint64_t begin = 0;
    uint64_t end = first_row;
    for (uint64_t token = 0; token < tokens; ++token) {
      if ((row_readers[token] & readers) == 0) continue;
      const uint64_t start = first_row + token * stride;
      if (start - end > gap) {
        ranges[count++] = {begin, end - begin};
        if (count == kMaxRanges) break;
        begin = start;
      }
      end = start + stride;
    }
    if (count == kMaxRanges) continue;
    ranges[count] = {begin, end - begin};
    return count + 1;
  }
}

bool Feed::pump(const FeedOrder& order, Connection& connection, TrafficCounters& traffic) {
  const bool withdrawn = order.ending == Notice::Type::kRetired;
  const bool sending = order.writer && !withdrawn && !order.reader_replaced;
  const bool sent = sending && send_new_blocks(order, connection, traffic);
  if (!order.ending || (sending && !publications_)) return sent;

  if (ended_with_ != order.ending) {
    const Notice notice{.mirror = order.offer.mirror, .type = *order.ending};
    if (!connection.write({.header = bytes_of(notice)})) return sent;
    ended_with_ = order.ending;
    last_write_ = connection.writes_started();
    return true;
  }
  if (withdrawn && !is_writing(connection)) retired_.store(true, std::memory_order_release);
  return sent;
}

bool Feed::send_new_blocks(const FeedOrder& order, Connection& connection, TrafficCounters& traffic) {
  if (epoch_ != order.offer.epoch) {  // New readers: send whatever is still open again.
    epoch_ = order.offer.epoch;
    publications_.reset();
    sent_versions_ = {};
  }
  const std::array<uint64_t, 3> publications{order.writer->control().head().publications.load(),
                                             order.summer ? order.summer->claim().incarnation : 0,
                                             order.summer ? order.summer->control().head().publications.load() : 0};
  if (publications == publications_) return false;
  publications_ = publications;
  bool sent = false;
  for (int stage = 0; stage < order.writer->claim().group.stages; ++stage) {
    const Sent result = send_block(order, stage, connection, traffic);
    const bool deferred = result == Sent::kLater;
    if (deferred) publications_.reset();
    if (!std::exchange(deferred_[stage], deferred) && deferred) add(traffic.deferrals, 1);
    sent = sent || result == Sent::kYes;
  }
  return sent;
}

Feed::Sent Feed::send_block(const FeedOrder& order, int stage, Connection& connection, TrafficCounters& traffic) {
  const LocalRank& writer = *order.writer;
  const Group& group = writer.claim().group;
  const bool request = writer.claim().role == Role::kAttention;
  const uint64_t block = first_block(group, writer.claim().role, order.offer.reply_reader) + stage;
  const HeaderSlot& slot = writer.control().slot(block);
  if (slot.version() == sent_versions_[stage]) return Sent::kNothingNew;

  BlockNotice message;
  message.notice = {.mirror = order.offer.mirror, .epoch = order.offer.epoch, .stage = static_cast<uint16_t>(stage)};
  Header& header = message.header;
  const uint64_t version = slot.read(header);
  if (version == 0) return Sent::kNothingNew;  // The writer counts a publication when it is done.
  if (request) header.ranks &= order.offer.readers;
  const bool routed_request = request && header.kind == Kind::kRouted;
  const bool wanted = request ? header.ranks != 0 && !slot.is_closed(header.sequence)
                              : header.incarnation == order.offer.reply_incarnation;
  const bool valid = routed_request ? header.count <= writer.layout().rows_per_block
                                    : header.payload_bytes <= writer.layout().block_bytes;
  if (!wanted || !valid) {
    sent_versions_[stage] = version;
    return Sent::kNothingNew;
  }

  if (header.offered && order.summer && !is_declined(header, *order.summer, block)) return Sent::kNothingNew;
  // A request that was given up may still be on another rail, and must not land on top of this one.
  if (connection.writes_finished() < last_writes_[stage]) return Sent::kLater;

  header.times.wire_ns -= static_cast<uint32_t>(header.posted_ns != 0 ? header.posted_ns : now().count());
  std::array<Range, kMaxRanges> ranges;
  ranges[0] = {0, header.payload_bytes};
  const size_t count = routed_request
                           ? routed_ranges(routed_layout(group), {writer.control().row_readers(block), header.count},
                                           header.ranks, ranges)
                           : std::min<size_t>(header.payload_bytes, 1);
  const Write write{.source = order.outbox,
                    .source_base = block * writer.layout().block_bytes,
                    .target = order.offer.mirror,
                    .target_key = order.offer.key,
                    .target_base = stage * writer.layout().block_bytes,
                    .ranges = std::span(ranges).first(count),
                    .header = bytes_of(message).first(message.used_bytes())};
  if (!connection.write(write)) return Sent::kLater;

  sent_versions_[stage] = version;
  last_writes_[stage] = last_write_ = connection.writes_started();
  add(traffic.transfers, 1);
  add(traffic.ranges, count);
  for (const Range& range : write.ranges) add(traffic.bytes, range.bytes);
  return Sent::kYes;
}

}  // namespace afdlink
