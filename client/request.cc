#include "afdlink/client/request.h"

#include "afdlink/base/bits.h"
#include "afdlink/client/stage_log.h"

namespace afdlink {

void RequestName::still_open() const {
  throw InvalidArgument("{} is still open; wait for it or cancel it first", text());
}
void RequestName::over() const { throw InvalidArgument("{} is over: it was finished, cancelled or replaced", text()); }
void RequestName::cancelled() const { throw InvalidArgument("{} was cancelled", text()); }

void RequestName::of_other_kind(Kind actual) const {
  throw InvalidArgument("{} needs {}", text(), actual == Kind::kRouted ? "combine, not wait" : "wait, not combine");
}

void RequestName::timed_out(const Rank& rank, const View& view, Nanos timeout, uint64_t awaited) const {
  ++rank.control().head().tally.timeouts;
  const auto is_awaited = [&](int ffn) { return (awaited & bit(ffn)) != 0; };
  rank.time_out(timeout, fmt::format("replies to {} from {}", text(), view.describe_all(Role::kFfn, is_awaited)));
}

void RequestName::lost(const Rank& rank, const View& view, int ffn) const {
  ++rank.control().head().tally.losses;
  throw PeerLost("{} did not answer {}", view.describe(Role::kFfn, ffn), text());
}

void RequestName::refused(const Rank& rank, const View& view, int ffn, const Header& reply) const {
  ++rank.control().head().tally.remote_errors;
  const std::string peer = view.describe(Role::kFfn, ffn);
  if (reply.kind != Kind::kFailure) throw RemoteError("{} sent a malformed reply to {}", peer, text());
  const size_t bytes = std::min({size_t{reply.count}, reply.detail_words * sizeof(uint64_t), sizeof reply.detail});
  throw RemoteError("{} failed {}: {}", peer, text(),
                    std::string_view(reinterpret_cast<const char*>(reply.detail.data()), bytes));
}

void throw_replaced(const Rank& rank) {
  throw Unavailable("{} has been replaced by another process", rank_name(rank.role(), rank.rank()));
}

Request::Turn::Turn(Request& request) : request_(request) {
  if (request.busy_.exchange(true, std::memory_order_acquire)) {
    throw InvalidArgument("stage {} is in use by another thread", request.stage_);
  }
}

Request::Choosing::Choosing(Request& request) : choosing_(request.rank_.dependence(request.stage_).choosing) {
  choosing_.store(request.view_ ? request.view_->version : 1);
}

Request::Request(Rank& rank, int stage)
    : rank_(rank), stage_(stage), handle_{.stage = stage, .incarnation = rank.incarnation()}, replies_(rank.peers()) {
  dense_replies_.reserve(rank.peers());
}

const View& Request::current_view() {
  rank_.refresh(view_);
  return *view_;
}

void Request::check_free() const {
  rank_.check();
  if (state_ == State::kWaiting) name().still_open();
}

void Request::give_up() {
  if (state_ == State::kIdle) return;
  // Unlike closing it, this reaches the mirrors too.
  Header header;
  header.ranks = readers_;
  publish(header);
  state_ = State::kIdle;
}

Handle Request::post(Header& header, uint64_t needed, Nanos started) {
  header.posted_ns = now().count();
  publish(header);
  times_ = {.started_ns = started.count(),
            .posted_ns = header.posted_ns,
            .request = header.sequence,
            .layer = header.layer,
            .count = header.count};
  request_bytes_ = header.payload_bytes;
  state_ = State::kWaiting;
  handle_.layer = header.layer;
  handle_.tokens = header.kind == Kind::kRouted ? header.count : 0;
  kind_ = header.kind;
  readers_ = header.ranks;
  needed_ = needed;
  reported_ = 0;
  return handle_;
}

void Request::publish(Header& header) {
  header.sequence = ++handle_.sequence;
  header.incarnation = handle_.incarnation;
  rank_.dependence(stage_).readers.store(header.kind == Kind::kNone ? 0 : header.ranks, std::memory_order_release);
  rank_.publish(stage_, header);
  const View& view = current_view();
  for (const int ffn : SetBits(header.ranks)) view.wake_reader(ffn);
}

void Request::follow_device() {
  const HeaderSlot& slot = rank_.control().slot(stage_);
  Header header;
  const bool open = slot.read(header) != 0 && header.kind != Kind::kNone && !slot.is_closed(header.sequence);
  state_ = open ? State::kWaiting : State::kIdle;
  if (std::exchange(handle_.sequence, header.sequence) != header.sequence) reported_ = 0;
  handle_.layer = header.layer;
  kind_ = header.kind;
  readers_ = needed_ = header.ranks;
}

Handle Request::open_handle() const {
  if (state_ == State::kIdle) throw InvalidArgument("stage {} has no open request", stage_);
  return handle_;
}

void Request::check_open(const Handle& handle, Kind kind) const {
  if (handle.incarnation != handle_.incarnation) throw InvalidArgument("the handle belongs to another rank");
  if (state_ == State::kIdle || handle.sequence != handle_.sequence) RequestName{stage_, handle.layer}.over();
  if (kind != kind_) name().of_other_kind(kind_);
}

uint64_t Request::await_replies(Nanos timeout) {
  state_ = State::kWaitFailed;  // Until `finish`.
  replied_ = summers_ = summed_ = 0;
  if (!rank_.wait(timeout, [&] { return poll_replies(); })) name().timed_out(rank_, *view_, timeout, outstanding_);
  times_.answered_ns = now().count();
  return replied_ &= ~summed_;
}

Attention::Replies Request::await_dense(TimeLimit timeout) {
  dense_replies_.clear();
  for (const int ffn : SetBits(await_replies(rank_.resolve(timeout)))) {
    const PeerBlocks& blocks = reply_blocks(ffn);
    Reply& reply = replies_[ffn];
    if (!read_dense(reply.header, blocks.payload(stage_), blocks.block_bytes(), reply.tensors)) reject_reply(ffn);
    dense_replies_.push_back({ffn, std::span(reply.tensors).first(reply.header.count)});
  }
  return dense_replies_;
}

bool Request::poll_replies() {
  // The view comes first: a peer's last reply is published before anyone hears of its loss.
  if (rank_.refresh(view_)) replied_ = summers_ = summed_ = 0;
  for (const int ffn : SetBits(readers_ & ~replied_ & ~summed_)) {
    if (const PeerView& peer = view_->peers[ffn]; peer.blocks && read_reply(ffn, peer)) replied_ |= bit(ffn);
  }
  outstanding_ = 0;
  for (const int ffn : SetBits(readers_ & ~replied_ & ~summed_)) {
    const PeerView& peer = view_->peers[ffn];
    const bool needed = (needed_ & bit(ffn)) != 0;
    if (needed || peer.responsive()) outstanding_ |= bit(ffn);
    // Each loss is raised once, so that waiting again waits for the successor.
    uint64_t& reported = replies_[ffn].reported_loss;
    if (needed && peer.presence == Presence::kLost && ((reported_ & bit(ffn)) == 0 || reported != peer.incarnation)) {
      reported_ |= bit(ffn);
      reported = peer.incarnation;
      name().lost(rank_, *view_, ffn);
    }
  }
  if (outstanding_ != 0 && cancelled_.load() == handle_.sequence) name().cancelled();
  return outstanding_ == 0;
}

bool Request::read_reply(int ffn, const PeerView& peer) {
  const HeaderSlot& slot = peer.blocks->slot(stage_);
  if (slot.sequence() != handle_.sequence) return false;
  Reply& reply = replies_[ffn];
  reply.version = slot.read(reply.header);
  const Header& header = reply.header;
  if (reply.version == 0 || header.sequence != handle_.sequence || header.incarnation != handle_.incarnation)
    return false;
  if (header.kind != kind_) reject_reply(ffn);
  const uint64_t others = header.ranks & ~bit(ffn);
  if (others == 0) return true;
  if (!is_sum_of(header, ffn, rank_.reduce_groups()[ffn], needed_, rank_.rank())) reject_reply(ffn);
  summers_ |= bit(ffn);
  summed_ |= others;
  return true;
}

void Request::reject_reply(int ffn) const { name().refused(rank_, *view_, ffn, reply(ffn)); }

void Request::finish() {
  // A reply to the open request changes only if a successor to this rank has been answered in its place.
  std::atomic_signal_fence(std::memory_order_acquire);
  for (const int ffn : SetBits(replied_)) {
    const HeaderSlot& slot = reply_blocks(ffn).slot(stage_);
    if (slot.version() == replies_[ffn].version) continue;
    Header header;  // A link that was made again publishes the same reply again.
    const bool readable = rank_.wait(1s, [&] { return slot.read(header) != 0; });
    if (!readable || header.incarnation != handle_.incarnation) throw_replaced(rank_);
  }
  if (rank_.refused()) rank_.check();
  rank_.control().slot(stage_).close(handle_.sequence);
  rank_.dependence(stage_).readers.store(0, std::memory_order_release);
  state_ = State::kIdle;
  log();
}

void Request::log() {
  const LogEntry entry(rank_, stage_);
  uint64_t reply_bytes = 0;
  for (const int ffn : SetBits(replied_)) {
    const Header& header = reply(ffn);
    entry.set_pair(ffn, header.times);
    for (size_t i = 0; const int member : SetBits(header.ranks & ~bit(ffn))) {
      entry.set_pair(member, as_contributor(header.detail[i++], header.times));
    }
    reply_bytes += header.payload_bytes;
  }
  times_.ranks = replied_ | summed_;
  times_.finished_ns = now().count();
  entry.finish(times_, request_bytes_, reply_bytes);
}

void Request::end_wait(uint64_t sequence) {
  cancelled_.store(sequence);
  rank_.wake_own_threads();
}

void Request::cancel(const Handle& handle) {
  if (handle.incarnation != rank_.incarnation()) throw InvalidArgument("the handle belongs to another rank");
  end_wait(handle.sequence);
  // Whoever has the turn leaves soon, unless it is waiting for a later request, which this one does not concern.
  const HeaderSlot& slot = rank_.control().slot(stage_);
  while (slot.sequence() == handle.sequence) {
    if (busy_.exchange(true, std::memory_order_acquire)) {
      std::this_thread::yield();
      continue;
    }
    if (handle.sequence == handle_.sequence) give_up();
    busy_.store(false, std::memory_order_release);
    return;
  }
}

}  // namespace afdlink
