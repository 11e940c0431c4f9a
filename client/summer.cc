#include "afdlink/client/summer.h"

#include "afdlink/base/bits.h"
#include "afdlink/client/inbox.h"
#include "afdlink/kernels/cpu/routed.h"

namespace afdlink {

// The reply to one sender.
class Summer::Sum {
 public:
  Sum(const Summer& summer, BatchState& batch, int sender)
      : summer_(summer),
        rank_(summer.inbox_.rank()),
        batch_(batch),
        sender_(sender),
        taken_(batch.by_sender[sender]),
        request_(*batch.view->peers[sender].blocks),
        block_(static_cast<int>(first_block(rank_.group(), Role::kFfn, sender)) + taken_.stage),
        own_rows_(batch.routes.plan.blocks[sender].reply_rows),
        row_writers_(kernels::list_writers(rank_.routed(), request_.payload(taken_.stage), taken_.header.count,
                                           summer.members_, batch.row_writers)) {
    for (const uint64_t writers : row_writers_) {
      fellows_ |= writers & ~summer.own_;
      for (const int member : SetBits(writers)) ++rows_[member];
    }
    sources_[rank_.rank()] = summer.own_rows(sender, taken_.stage);
  }

  // Returns whether there is nothing left to wait for.
  bool poll() {
    if (rank_.refresh(batch_.fellows)) found_ = 0;
    const bool given_up = request_.slot(taken_.stage).sequence() != taken_.header.sequence;
    if (given_up || batch_.fellows->peers[sender_].presence == Presence::kLost) return true;
    for (const int member : SetBits(fellows_ & ~found_)) {
      const PeerView& fellow = batch_.fellows->fellows[member];
      if (!fellow.blocks) return true;
      // A member publishes all that it offers first, so if it waits too, that is in another batch, and perhaps for us.
      const bool hopeless = !fellow.responsive() || fellow.blocks->slot(0).is_summing();
      Header reply;
      versions_[member] = fellow.blocks->slot(block_).read(reply);
      const bool replied = versions_[member] != 0 && reply.sequence == taken_.header.sequence &&
                           reply.incarnation == taken_.header.incarnation;
      if (replied ? reply.kind != Kind::kRouted || reply.count != rows_[member] : hopeless) return true;
      if (!replied) continue;
      found_ |= bit(member);
      sources_[member] = fellow.blocks->payload(block_);
      times_[member] = reply.times;
    }
    return found_ == fellows_;
  }

  void publish() {
    Header header;
    header.kind = Kind::kRouted;
    if (!add_up(header)) {
      header.count = own_rows_;
      std::memcpy(rank_.payload(block_), sources_[rank_.rank()], rank_.routed().reply_bytes(own_rows_));
    }
    header.payload_bytes = rank_.routed().reply_bytes(header.count);
    Tally& tally = rank_.control().head().tally;
    if (fellows_ != 0) (header.ranks != 0 ? tally.sums : tally.missed_sums).fetch_add(1, std::memory_order_relaxed);
    summer_.inbox_.finish_reply(batch_, sender_, header);
  }

 private:
  bool add_up(Header& header) const {
    if (fellows_ == 0 || found_ != fellows_ || rows_[rank_.rank()] != own_rows_) return false;
    kernels::combine(rank_.routed(), row_writers_, {.blocks = sources_}, rank_.payload(block_));
    std::atomic_signal_fence(std::memory_order_acquire);
    for (const int member : SetBits(fellows_)) {
      if (batch_.fellows->fellows[member].blocks->slot(block_).version() != versions_[member]) return false;
    }
    header.ranks = fellows_;
    header.count = row_writers_.size();
    for (const int member : SetBits(fellows_))
      header.detail[header.detail_words++] = std::bit_cast<uint64_t>(times_[member]);
    return true;
  }

  const Summer& summer_;
  Rank& rank_;
  BatchState& batch_;
  const int sender_;
  const Taken& taken_;
  const PeerBlocks& request_;
  const int block_;
  const uint32_t own_rows_;
  const std::span<const uint64_t> row_writers_;
  uint64_t fellows_ = 0;  // The other members that have rows.
  uint64_t found_ = 0;
  std::array<uint32_t, kMaxFfnRanks> rows_{};
  std::array<const std::byte*, kMaxFfnRanks> sources_{};
  std::array<uint64_t, kMaxFfnRanks> versions_{};
  std::array<PairTimes, kMaxFfnRanks> times_;
};

Summer::Summer(Inbox& inbox, Nanos patience)
    : inbox_(inbox),
      patience_(patience),
      own_(bit(inbox.rank().rank())),
      members_(inbox.rank().reduce_groups()[inbox.rank().rank()]),
      block_bytes_(whole_lines(inbox.rank().routed().reply_bytes(inbox.rank().group().max_tokens))) {
  const Group& group = inbox.rank().group();
  if (members_ == own_ || inbox.rank().on_gpu()) return;
  own_rows_ =
      Mapping::anonymous(ceil_div(group.attention_ranks, std::popcount(members_)) * group.stages * block_bytes_);
}

std::byte* Summer::own_rows(int sender, int stage) const {
  return own_rows_.data() + (sender / std::popcount(members_) * inbox_.rank().group().stages + stage) * block_bytes_;
}

void Summer::offer(int sender, const Header& request, Header& reply) const {
  reply.offered =
      request.mirrored && reply.count != 0 && is_left_to_summer(members_, inbox_.rank().rank(), sender, request.ranks);
}

void Summer::wake_summer(BatchState& batch, int sender) const {
  inbox_.rank().refresh(batch.fellows);
  batch.fellows->wake_fellows(summer(sender));
}

void Summer::answer(BatchState& batch) {
  Rank& rank = inbox_.rank();
  std::atomic<uint64_t>& summing = rank.control().slot(0).summing();
  summing.fetch_add(1);
  rank.refresh(batch.fellows);
  batch.fellows->wake_fellows(members_);

  std::exception_ptr interruption;
  const Nanos deadline = now() + patience_;
  for (const OpenRequest& request : batch.requests) {
    if (!batch.by_sender[request.sender].computed) continue;
    Sum sum(*this, batch, request.sender);
    try {
      rank.wait(interruption ? 0s : deadline - now(), [&] { return sum.poll(); });
    } catch (...) {
      interruption = std::current_exception();
    }
    sum.publish();
  }
  summing.fetch_sub(1);
  if (interruption) std::rethrow_exception(interruption);
}

}  // namespace afdlink
