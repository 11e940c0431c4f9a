#include "afdlink/client/attachment.h"

#include "afdlink/base/bits.h"

namespace afdlink {

Attachment::Attachment(Network& network, std::string socket, Claim claim, const OwnMemory& memory,
                       Accelerator* accelerator)
    : network_(network),
      socket_(std::move(socket)),
      claim_(std::move(claim)),
      memory_(memory),
      accelerator_(accelerator),
      ticker_(network.every(kTick, [this] { tick(); })) {
  change_view([&](View& view) {
    view.peers.resize(claim_.group.ranks(other(claim_.role)));
    if (fellows_of(claim_.group, claim_.role, claim_.rank) != 0) view.fellows.resize(claim_.group.ffn_ranks);
    unmapped_.resize(view.peers.size() + view.fellows.size());
  });
  if (accelerator != nullptr)
    accelerator_news_ = network.when_signalled(accelerator->news_fd(), [this] { follow_accelerator(); });
  try {
    connect();
  } catch (const Unavailable& error) {
    throw Unavailable("{}; is a server running? Start one with `afdlink up` or `afdlink server`", error.what());
  }
}

void Attachment::check() const {
  if (!ended()) return;
  const std::lock_guard lock(mutex_);
  throw_error(ending_.code, ending_.reason);
}

std::shared_ptr<const View> Attachment::view() const {
  const std::lock_guard lock(mutex_);
  return view_;
}

void Attachment::connect() {
  channel_ = network_.dial(Network::Scope::kNode, socket_);
  channel_->open([this](const Message& message, std::vector<Fd>& fds) { handle(message, fds); },
                 [this](const std::string& reason) { on_disconnect(reason); });
  mirrors_ordered_ = 0;
  if (memory_.dma_buf) {
    channel_->send(claim_, {memory_.control_fd.get(), memory_.outbox_fd.get(), memory_.dma_buf.get()});
  } else {
    channel_->send(claim_, {memory_.control_fd.get(), memory_.outbox_fd.get()});
  }
}

void Attachment::tick() {
  if (ended()) return hang_up();
  if (accelerator_ != nullptr) accelerator_->tick();
  if (channel_) {
    if (++ticks_ % kTicksPerHeartbeat == 0) channel_->send(Heartbeat{cleared_drains()});
    return;
  }
  try {
    connect();
  } catch (const Unavailable&) {  // Still down, which the view already says.
  }
}

std::vector<uint64_t> Attachment::cleared_drains() const {
  uint64_t awaited = 0;
  for (const Dependence& stage : memory_.control.head().dependences) {
    if (const uint64_t version = stage.choosing.load(); version != 0 && version < view_->version) return {};
    awaited |= stage.readers.load();
  }
  std::vector<uint64_t> cleared;
  for (int rank = 0; const PeerView& peer : view_->peers) {
    if (peer.drain != 0 && (awaited & bit(rank)) == 0) cleared.push_back(peer.drain);
    ++rank;
  }
  return cleared;
}

void Attachment::handle(const Message& message, std::vector<Fd>& descriptors) {
  try {
    std::visit(
        Overloaded{[&](const Peer& peer) { on_peer(peer, descriptors); },
                   [&](const Attached&) { on_attached(descriptors); },
                   [&](const MirrorMemory&) {
                     if (!memory_.dma_buf)
                       throw InvalidArgument("the server wants device memory of a rank that has none");
                     accelerator_->stock_mirrors(++mirrors_ordered_);
                   },
                   [&](const Trouble& trouble) { change_view([&](View& view) { view.trouble = trouble.text; }); },
                   [&](const Refusal& refusal) { end(State::kRefused, refusal.code, refusal.reason); }, kUnexpected},
        message);
  } catch (const Error& error) {
    end(State::kRefused, ErrorCode::kUnavailable, error.what());
  }
}

void Attachment::on_peer(const Peer& peer, std::vector<Fd>& descriptors) {
  check_range("a peer's rank", peer.rank, 0, std::ssize(peer.fellow ? view_->fellows : view_->peers) - 1);
  const auto blocks = peer.place == Place::kNowhere ? nullptr : std::make_shared<PeerBlocks>(claim_, peer, descriptors);
  auto& backlog = unmapped_[(peer.fellow ? view_->peers.size() : 0) + peer.rank];
  if (accelerator_ == nullptr || (!blocks && backlog.empty())) return apply(peer, blocks);
  if (backlog.empty()) apply(peer, nullptr);  // A predecessor's loss must not wait: it is what frees the GPU.
  if (blocks) accelerator_->map(blocks);
  backlog.emplace_back(peer, blocks);
}

void Attachment::follow_accelerator() {
  if (const std::string failure = accelerator_->failure(); !failure.empty()) {
    return end(State::kRefused, ErrorCode::kUnavailable, failure);
  }
  for (auto& backlog : unmapped_) {
    for (; !backlog.empty(); backlog.pop_front()) {
      const auto& [peer, blocks] = backlog.front();
      if (blocks && blocks->device_slots() == nullptr) break;
      apply(peer, blocks);
    }
  }
  for (; channel_ && mirrors_ordered_ > 0; --mirrors_ordered_) {
    const std::optional<DeviceDescriptors> mirror = accelerator_->take_mirror();
    if (!mirror) break;
    channel_->send(MirrorMemory{}, {mirror->handle.get(), mirror->dma_buf.get()});
  }
}

void Attachment::apply(const Peer& peer, const std::shared_ptr<const PeerBlocks>& blocks) {
  change_view([&](View& view) {
    PeerView& known = (peer.fellow ? view.fellows : view.peers)[peer.rank];
    if (blocks) {
      known = {Presence::kLive, peer.incarnation, peer.node, blocks};
    } else if (!known.blocks) {
      known.node = peer.node;
    } else if (peer.incarnation != known.incarnation) {
      known.presence = Presence::kLost;
    }
    known.suspect = peer.suspect;
    known.drain = peer.drain;
  });
}

void Attachment::on_attached(std::vector<Fd>& descriptors) {
  check_range("the number of the server's descriptors", std::ssize(descriptors), 2, 2);
  auto server = std::make_shared<Doorbell>(
      Doorbell{ControlArea(descriptors[0].get(), {}, Access::kRead), std::move(descriptors[1])});
  claim_.held = true;
  change_view([&](View& view) { view.server = server; });
  State attaching = State::kAttaching;
  state_.compare_exchange_strong(attaching, State::kAttached);
  memory_.control.head().bell.ring();
}

void Attachment::on_disconnect(const std::string& reason) {
  if (!claim_.held)
    end(State::kRefused, ErrorCode::kUnavailable, fmt::format("lost the server at {}: {}", socket_, reason));
  // Peers on this node are still read in place, and the others are not lost just because the server is.
  change_view([&](View& view) { view.trouble = fmt::format("the server at {} is down ({})", socket_, reason); });
  channel_.reset();
}

void Attachment::change_view(const std::function<void(View&)>& change) {
  auto next = view_ ? std::make_shared<View>(*view_) : std::make_shared<View>();
  change(*next);
  ++next->version;
  const auto is_gpu = [](const PeerView& peer) { return peer.presence == Presence::kLive && peer.blocks->from_gpu(); };
  const bool waits_on_gpu = std::ranges::any_of(next->peers, is_gpu) || std::ranges::any_of(next->fellows, is_gpu);
  longest_sleep_.store(waits_on_gpu ? kGpuSleep : kMaxSleep);
  if (accelerator_ != nullptr) accelerator_->show(*next);
  std::shared_ptr<const View> previous;  // Unmapped outside the lock.
  {
    const std::lock_guard lock(mutex_);
    previous = std::exchange(view_, next);
  }
  view_version_.store(next->version);
  memory_.control.head().bell.ring();
  // A block published under the previous view did not wake readers that it lacked.
  for (int peer = 0; peer < std::ssize(next->peers); ++peer) {
    if (!previous || previous->peers[peer].blocks != next->peers[peer].blocks) next->wake_reader(peer);
  }
  if (previous && previous->server != next->server) next->wake_server();
}

void Attachment::end(State state, ErrorCode code, const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (ended()) return;
    const std::string rank = rank_name(claim_.role, claim_.rank);
    if (state_.load() == State::kAttached) {
      ending_ = {ErrorCode::kUnavailable,
                 fmt::format("{} of group '{}' cannot be used: {}", rank, claim_.group.name, reason)};
    } else {
      ending_ = {code, fmt::format("cannot attach {}: {}", rank, reason)};
    }
    state_.store(state);
  }
  if (accelerator_ != nullptr) accelerator_->end();
  memory_.control.head().bell.ring();
}

}  // namespace afdlink
