#include "afdlink/client/request.h"

#include "afdlink/base/bits.h"

namespace afdlink {

Request::Turn::Turn(Request& request) : request_(request) {
  if (request.busy_.exchange(true, std::memory_order_acquire)) {
    throw InvalidArgument("stage {} is in use by another thread", request.stage_);
  }
}

Request::Choosing::Choosing(Request& request) : choosing_(request.rank_.dependence(request.stage_).choosing) {
  choosing_.store(request.view_ ? request.view_->version : 1);
}

Request::Request(Rank& rank, int stage)
    : rank_(rank), stage_(stage), handle_{.stage = stage, .incarnation = rank.incarnation()}, replies_(rank.peers()) {}

const View& Request::current_view() {
  rank_.refresh(view_);
  return *view_;
}

void Request::check_free() const {
  rank_.check();
  if (state_ == State::kWaiting) throw InvalidArgument("{} is still open; wait for it or cancel it first", describe());
}

void Request::give_up() {
  if (state_ == State::kIdle) return;
  // Unlike closing it, this reaches the mirrors too.
  Header header;
  header.ranks = readers_;
  publish(header);
  state_ = State::kIdle;
}

Handle Request::post(Header& header, uint64_t needed) {
  header.posted_ns = now().count();
  publish(header);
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

Handle Request::open_handle() const {
  if (state_ == State::kIdle) throw InvalidArgument("stage {} has no open request", stage_);
  return handle_;
}

void Request::check_open(const Handle& handle, Kind kind) const {
  if (handle.incarnation != handle_.incarnation) throw InvalidArgument("the handle belongs to another rank");
  if (state_ == State::kIdle || handle.sequence != handle_.sequence) {
    throw InvalidArgument("the request for layer {} on stage {} is over: it was finished, cancelled or replaced",
                          handle.layer, stage_);
  }
  if (kind == kind_) return;
  throw InvalidArgument("{} needs {}", describe(), kind_ == Kind::kRouted ? "combine, not wait" : "wait, not combine");
}

uint64_t Request::await_replies(Nanos timeout) {
  state_ = State::kWaitFailed;  // Until `finish`.
  replied_ = 0;
  if (!rank_.wait(timeout, [&] { return poll_replies(); })) {
    const auto awaited = [&](int ffn) { return (outstanding_ & bit(ffn)) != 0; };
    rank_.time_out(timeout, fmt::format("replies to {} from {}", describe(), view_->describe_all(Role::kFfn, awaited)));
  }
  return replied_;
}

bool Request::poll_replies() {
  // The view comes first: a peer's last reply is published before anyone hears of its loss.
  if (rank_.refresh(view_)) replied_ = 0;
  outstanding_ = 0;
  for (const int ffn : SetBits(readers_ & ~replied_)) {
    const PeerView& peer = view_->peers[ffn];
    const bool needed = (needed_ & bit(ffn)) != 0;
    if (peer.blocks && read_reply(ffn, peer)) {
      replied_ |= bit(ffn);
      continue;
    }
    if (needed || peer.responsive()) outstanding_ |= bit(ffn);
    // Each loss is raised once, so that waiting again waits for the successor.
    uint64_t& reported = replies_[ffn].reported_loss;
    if (needed && peer.presence == Presence::kLost && ((reported_ & bit(ffn)) == 0 || reported != peer.incarnation)) {
      reported_ |= bit(ffn);
      reported = peer.incarnation;
      throw PeerLost("{} did not answer {}", view_->describe(Role::kFfn, ffn), describe());
    }
  }
  if (outstanding_ != 0 && cancelled_.load() == handle_.sequence) throw InvalidArgument("{} was cancelled", describe());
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
  if (header.kind == Kind::kFailure) {
    const std::string_view reason(reinterpret_cast<const char*>(header.detail.data()),
                                  std::min<size_t>(header.count, header.detail_words * sizeof(uint64_t)));
    throw RemoteError("{} failed {}: {}", view_->describe(Role::kFfn, ffn), describe(), reason);
  }
  if (header.kind != kind_) reject_reply(ffn);
  return true;
}

void Request::reject_reply(int ffn) const {
  throw RemoteError("{} sent a malformed reply to {}", view_->describe(Role::kFfn, ffn), describe());
}

void Request::finish() {
  // A reply to the open request changes only if a successor to this rank has been answered in its place.
  std::atomic_signal_fence(std::memory_order_acquire);
  for (const int ffn : SetBits(replied_)) {
    const HeaderSlot& slot = reply_blocks(ffn).slot(stage_);
    if (slot.version() == replies_[ffn].version) continue;
    Header header;  // A link that was made again publishes the same reply again.
    const bool readable = rank_.wait(1s, [&] { return slot.read(header) != 0; });
    if (!readable || header.incarnation != handle_.incarnation) {
      throw Unavailable("{} has been replaced by another process", rank_name(Role::kAttention, rank_.rank()));
    }
  }
  if (rank_.refused()) rank_.check();
  rank_.control().slot(stage_).close(handle_.sequence);
  rank_.dependence(stage_).readers.store(0, std::memory_order_release);
  state_ = State::kIdle;
}

void Request::cancel(const Handle& handle) {
  if (handle.incarnation != rank_.incarnation()) throw InvalidArgument("the handle belongs to another rank");
  cancelled_.store(handle.sequence);
  rank_.wake_own_threads();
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

std::string Request::describe() const {
  return fmt::format("the request for layer {} on stage {}", handle_.layer, stage_);
}

}  // namespace afdlink
