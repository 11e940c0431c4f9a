#include "afdlink/transport/verbs/connection.h"

#include <algorithm>
#include <cstring>

#include "afdlink/base/bits.h"

namespace afdlink {
namespace {

// A header's message starts with the name of the write's target, or zero if it has no ranges.
constexpr uint32_t kNameBytes = sizeof(uint64_t);
static_assert(kNameBytes + kMaxHeaderBytes <= RailQueues::kBufferBytes);

void add(std::atomic<uint64_t>& counter, uint64_t amount) { counter.fetch_add(amount, std::memory_order_relaxed); }

}  // namespace

// ---- Sending

bool VerbsConnection::write(const Write& write) {
  if (failed() || unfinished() == kMaxWrites || proven_ == 0) return false;
  uint64_t bytes = 0;
  for (const Range& range : write.ranges) bytes += range.bytes;
  const uint64_t most_requests = write.ranges.size() + bytes / longest_message_ + 1;
  VerbsRegion::Key key;
  if (most_requests > kMaxChain) fail("a write needs too many of these ports' messages");
  if (bytes != 0 && write.target_key.size() != sizeof key) fail("the key of a write's target is malformed");
  if (failed()) return false;
  if (bytes != 0) std::memcpy(&key, write.target_key.data(), sizeof key);

  const LaneMask chosen = choose_lanes(write, key.near, bytes);
  for (const int lane : SetBits(chosen)) {
    if (lanes_[lane].free_requests < most_requests) return false;
  }
  const Immediate immediate{static_cast<uint16_t>(writes_started()), static_cast<uint16_t>(std::popcount(chosen))};
  Cursor cursor{write.ranges.data()};
  uint64_t shares_left = immediate.shares;
  for (const int lane : SetBits(chosen)) {
    const uint64_t share = shares_left == 1 ? bytes : round_up(bytes / shares_left, 64);
    if (!post_share(write, key, lane, cursor, share, immediate, --shares_left == 0)) return false;
    bytes -= share;
  }
  unfinished_shares_[writes_started() % kMaxWrites] = immediate.shares;
  start_write();
  return true;
}

// Those nearest the source, and of them those nearest the target; of these, the ones that have carried the least.
VerbsConnection::LaneMask VerbsConnection::choose_lanes(const Write& write, RailMask near_target,
                                                        uint64_t bytes) const {
  if (std::has_single_bit(proven_)) return proven_;
  const RailMask near_source = write.source == nullptr ? 0 : static_cast<const VerbsRegion*>(write.source)->near();
  std::array<LaneMask, 2> preferred{};
  for (const int rail : SetBits(connected_)) {
    const LaneMask lanes = low_bits(kMaxQueuePairs) << rail * kMaxQueuePairs;
    if ((near_source & bit(rail)) != 0) preferred[0] |= lanes;
    if ((near_target & bit(peer_rails_[rail])) != 0) preferred[1] |= lanes;
  }
  LaneMask candidates = proven_;
  for (const LaneMask lanes : preferred) {
    if ((candidates & lanes) != 0) candidates &= lanes;
  }

  const uint64_t shares = std::max<uint64_t>(bytes / kSmallestShare, 1);
  if (shares >= static_cast<uint64_t>(std::popcount(candidates))) return candidates;
  LaneMask chosen = 0;
  for (uint64_t share = 0; share < shares; ++share) {
    int lightest = -1;
    for (const int lane : SetBits(candidates & ~chosen)) {
      if (lightest < 0 || lanes_[lane].bytes < lanes_[lightest].bytes) lightest = lane;
    }
    chosen |= bit(lightest);
  }
  return chosen;
}

bool VerbsConnection::post_share(const Write& write, const VerbsRegion::Key& key, int lane, Cursor& cursor,
                                 uint64_t bytes, Immediate immediate, bool with_header) {
  const int rail = lane / kMaxQueuePairs;
  const RailQueues& queues = *queues_[rail];
  const auto* source = static_cast<const VerbsRegion*>(write.source);
  uint16_t length = 0;
  const auto append = [&](const ibv_sge& piece, ibv_wr_opcode opcode) -> ibv_send_wr& {
    sources_[length] = piece;
    chain_[length] = {.next = chain_.data() + length + 1, .sg_list = &sources_[length], .num_sge = 1, .opcode = opcode};
    return chain_[length++];
  };
  for (uint64_t left = bytes; left != 0;) {
    while (cursor.done == cursor.range->bytes) cursor = {cursor.range + 1};
    const uint64_t offset = cursor.range->offset + cursor.done;
    const auto piece = static_cast<uint32_t>(std::min({left, cursor.range->bytes - cursor.done, longest_message_}));
    append({source->address() + write.source_base + offset, piece, source->local_key(rail)}, IBV_WR_RDMA_WRITE)
        .wr.rdma = {key.address + write.target_base + offset, key.remote[peer_rails_[rail]]};
    cursor.done += piece;
    left -= piece;
  }

  const uint32_t slot = writes_started() % kMaxWrites;
  if (with_header) {
    const uint64_t name = write.ranges.empty() ? 0 : write.target;
    std::byte* message = queues.outgoing(slot);
    std::memcpy(message, &name, kNameBytes);
    std::ranges::copy(write.header, message + kNameBytes);
    const uint32_t size = kNameBytes + write.header.size();
    append(queues.element(message, size), IBV_WR_SEND_WITH_IMM).send_flags =
        size <= queues.inline_bytes() ? IBV_SEND_INLINE : 0;
  } else {
    chain_[length - 1].opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  }
  ibv_send_wr& last = chain_[length - 1];
  last.next = nullptr;
  last.wr_id = std::bit_cast<uint64_t>(Receipt{static_cast<uint16_t>(lane), length, slot});
  last.imm_data = std::bit_cast<uint32_t>(immediate);
  last.send_flags |= IBV_SEND_SIGNALED;

  ibv_send_wr* refused = nullptr;
  check(ibv_post_send(queues.queue_pair(lane % kMaxQueuePairs), chain_.data(), &refused), rail, "post a write");
  lanes_[lane].free_requests -= length;
  lanes_[lane].bytes += bytes;
  Port::Counters& counters = queues.port().counters();
  add(counters.bytes, bytes);
  add(counters.work_requests, length);
  add(counters.doorbells, 1);
  return !failed();
}

void VerbsConnection::on_sent(Receipt receipt) {
  lanes_[receipt.lane].free_requests += receipt.requests;
  --unfinished_shares_[receipt.slot];
  while (unfinished() != 0 && unfinished_shares_[writes_finished() % kMaxWrites] == 0) finish_write();
}

// ---- Receiving

bool VerbsConnection::poll(Receiver& receiver) {
  bool progress = false;
  for (const int rail : SetBits(failed() ? 0 : connected_)) {
    std::array<ibv_wc, 16> completions;
    const int count = ibv_poll_cq(queues_[rail]->completions(), completions.size(), completions.data());
    if (count == 0) continue;
    progress = true;
    check(count < 0 ? EIO : 0, rail, "poll a completion queue");
    for (int i = 0; i < count && !failed(); ++i) {
      const ibv_wc& completion = completions[i];
      if (completion.status != IBV_WC_SUCCESS) {
        fail(fmt::format("a completion on {} failed: {}", queues_[rail]->port().name(),
                         ibv_wc_status_str(completion.status)));
      } else if ((completion.opcode & IBV_WC_RECV) != 0) {
        on_received(rail, completion);
      } else if (completion.opcode == IBV_WC_RDMA_READ) {
        --flushing_;
      } else {
        on_sent(std::bit_cast<Receipt>(completion.wr_id));
      }
    }
  }
  if (progress) deliver(receiver);
  return progress;
}

void VerbsConnection::on_received(int rail, const ibv_wc& completion) {
  const RailQueues& queues = *queues_[rail];
  const auto buffer = static_cast<uint8_t>(completion.wr_id);
  const std::vector<uint32_t>& numbers = addresses_[rail].queue_pairs;
  const LaneMask lane =
      bit(rail * kMaxQueuePairs + static_cast<int>(std::ranges::find(numbers, completion.qp_num) - numbers.begin()));
  if ((proven_ & lane) == 0) {
    if (completion.opcode != IBV_WC_RECV || completion.byte_len < sizeof token_ ||
        std::memcmp(queues.incoming(buffer), &token_, sizeof token_) != 0) {
      return fail("the peer did not show the link's token");
    }
    proven_ |= lane;
    return check(queues.post_receive(buffer), rail, "post a receive");
  }

  const auto immediate = std::bit_cast<Immediate>(completion.imm_data);
  Arrival& arrival = arrivals_[immediate.write & (arrivals_.size() - 1)];
  ++arrival.arrived;
  arrival.rails |= bit(rail);
  if (completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) return check(queues.post_receive(buffer), rail, "post a receive");
  if (completion.byte_len < kNameBytes || completion.byte_len > kNameBytes + kMaxHeaderBytes) {
    return fail("the peer sent a malformed write");
  }
  arrival.shares = immediate.shares;
  arrival.header_bytes = completion.byte_len - kNameBytes;
  arrival.header_rail = rail;
  arrival.header_buffer = buffer;
}

void VerbsConnection::deliver(Receiver& receiver) {
  while (flushing_ == 0 && !failed()) {
    Arrival& arrival = arrivals_[delivered_ & (arrivals_.size() - 1)];
    if (arrival.shares == 0 || arrival.arrived != arrival.shares) return;
    const RailQueues& queues = *queues_[arrival.header_rail];
    const std::byte* message = queues.incoming(arrival.header_buffer);
    uint64_t name = 0;
    std::memcpy(&name, message, kNameBytes);
    const auto* target =
        name == 0 || arrival.rails == 0 ? nullptr : static_cast<const VerbsRegion*>(receiver.target(name));
    if (target != nullptr && target->needs_flush()) return flush(*target, std::exchange(arrival.rails, 0));

    receiver.on_header({message + kNameBytes, arrival.header_bytes});
    check(queues.post_receive(arrival.header_buffer), arrival.header_rail, "post a receive");
    arrival = {};
    ++delivered_;
  }
}

void VerbsConnection::flush(const VerbsRegion& region, RailMask rails) {
  for (const int rail : SetBits(rails)) {
    const RailQueues& queues = *queues_[rail];
    ibv_sge byte = queues.element(queues.scratch(), 1);
    ibv_send_wr request{.sg_list = &byte, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED};
    request.wr.rdma = {region.address(), region.remote_key(rail)};
    ibv_send_wr* refused = nullptr;
    check(ibv_post_send(queues.loopback(), &request, &refused), rail, "post a flush");
    add(queues.port().counters().flushes, 1);
    ++flushing_;
  }
}

void VerbsConnection::arm() {
  for (const int rail : SetBits(connected_)) check(queues_[rail]->arm(), rail, "arm a completion queue");
}

void VerbsConnection::check(int error, int rail, const char* action) {
  if (error != 0) fail(fmt::format("cannot {} on {}: {}", action, queues_[rail]->port().name(), errno_text(error)));
}

}  // namespace afdlink
