#include "afdlink/client/attachment.h"

#include <sys/socket.h>

#include <csignal>

#include "afdlink/base/socket.h"

namespace afdlink {
namespace {

constexpr Nanos kReconnectEvery = 20ms;

}  // namespace

Attachment::Attachment(std::string socket, Claim claim, const OwnDescriptors& descriptors, Bell own_bell)
    : socket_(std::move(socket)), claim_(std::move(claim)), descriptors_(descriptors), own_bell_(own_bell) {
  change_view([&](View& view) { view.peers.resize(claim_.group.ranks(other(claim_.role))); });
  try {
    connect();
  } catch (const Unavailable& error) {
    throw Unavailable("{}; is a server running? Start one with `afdlink up` or `afdlink server`", error.what());
  }
  background_->thread = std::thread([this] { run(); });
}

Attachment::~Attachment() {
  close();
  if (background_->pid != ::getpid()) std::ignore = background_.release();
}

void Attachment::close() {
  if (background_->pid != ::getpid()) return;
  std::call_once(background_->closed, [this] {
    end(ErrorCode::kUnavailable, "it is closed");
    background_->thread.join();
  });
}

void Attachment::check() const {
  if (state() != State::kEnded) return;
  const std::lock_guard lock(mutex_);
  throw_error(ending_.code, ending_.reason);
}

std::shared_ptr<const View> Attachment::view() const {
  const std::lock_guard lock(mutex_);
  return view_;
}

void Attachment::run() {
  sigset_t all;  // The application's signals are for its own threads.
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), "afdlink-rank");
  try {
    background_->loop.run();
  } catch (const std::exception& error) {
    end(ErrorCode::kUnavailable, error.what());
  }
  // A forked child may hold the socket too, so closing it would not tell the server.
  if (background_->channel) ::shutdown(background_->channel->socket(), SHUT_RDWR);
  background_->channel.reset();
}

void Attachment::connect() {
  background_->channel.emplace(
      background_->loop, dial_unix(socket_), [this](Message& message, std::vector<Fd>& fds) { handle(message, fds); },
      [this](const std::string& reason) { on_disconnect(reason); });
  background_->channel->send(claim_,
                             {descriptors_.control.get(), descriptors_.outbox.get(), descriptors_.eventfd.get()});
}

void Attachment::handle(Message& message, std::vector<Fd>& descriptors) {
  try {
    std::visit(
        Overloaded{[&](const Peer& peer) { on_peer(peer, descriptors); },
                   [&](const Attached&) { on_attached(descriptors); },
                   [&](const Trouble& trouble) { change_view([&](View& view) { view.trouble = trouble.text; }); },
                   [&](const Refusal& refusal) { end(refusal.code, refusal.reason); }, kUnexpected},
        std::as_const(message));
  } catch (const Error& error) {
    end(ErrorCode::kUnavailable, error.what());
  }
}

void Attachment::on_peer(const Peer& peer, std::vector<Fd>& descriptors) {
  const Role role = other(claim_.role);
  check_range("a peer's rank", peer.rank, 0, claim_.group.ranks(role) - 1);
  std::shared_ptr<const PeerBlocks> blocks;
  if (peer.place != Place::kNowhere) {
    blocks = std::make_shared<PeerBlocks>(claim_.group, role, claim_.rank, peer.place, descriptors);
  }
  change_view([&](View& view) {
    PeerView& known = view.peers[peer.rank];
    if (blocks) {
      known = {Presence::kLive, peer.incarnation, peer.node, blocks};
    } else if (!known.blocks) {
      known.node = peer.node;
    } else if (peer.incarnation != known.incarnation) {
      known.presence = Presence::kLost;
    }
  });
}

void Attachment::on_attached(std::vector<Fd>& descriptors) {
  check_range("the number of the server's descriptors", std::ssize(descriptors), 2, 2);
  auto server = std::make_shared<ServerBell>(
      ServerBell{ControlArea(descriptors[0].get(), {}, Access::kRead), std::move(descriptors[1])});
  claim_.held = true;
  change_view([&](View& view) { view.server = server; });
  State attaching = State::kAttaching;
  state_.compare_exchange_strong(attaching, State::kAttached);
  own_bell_.ring();
}

void Attachment::on_disconnect(const std::string& reason) {
  background_->channel.reset();
  if (!claim_.held) return end(ErrorCode::kUnavailable, fmt::format("lost the server at {}: {}", socket_, reason));
  // Peers on this node are still read in place, and the others are not lost just because the server is.
  change_view([&](View& view) { view.trouble = fmt::format("the server at {} is down", socket_); });
  background_->reconnect.emplace(background_->loop, kReconnectEvery, [this] {
    try {
      connect();
      background_->reconnect.reset();
    } catch (const Unavailable&) {  // NOLINT(bugprone-empty-catch): still down, which the view already says.
    }
  });
}

void Attachment::change_view(const std::function<void(View&)>& change) {
  auto next = view_ ? std::make_shared<View>(*view_) : std::make_shared<View>();
  change(*next);
  ++next->version;
  std::shared_ptr<const View> previous;  // Unmapped outside the lock.
  {
    const std::lock_guard lock(mutex_);
    previous = std::exchange(view_, next);
  }
  view_version_.store(next->version);
  own_bell_.ring();
  // A block published under the previous view did not wake readers that it lacked.
  for (int peer = 0; peer < std::ssize(next->peers); ++peer) {
    if (!previous || previous->peers[peer].blocks != next->peers[peer].blocks) next->wake_reader(peer);
  }
  if (previous && previous->server != next->server) next->wake_server();
}

void Attachment::end(ErrorCode code, const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (state() == State::kEnded) return;
    const std::string rank = fmt::format("{} of group '{}'", rank_name(claim_.role, claim_.rank), claim_.group.name);
    const bool was_attached = state() == State::kAttached;
    ending_ = {was_attached ? ErrorCode::kUnavailable : code,
               was_attached ? fmt::format("{} cannot be used: {}", rank, reason)
                            : fmt::format("cannot attach {}: {}", rank_name(claim_.role, claim_.rank), reason)};
    state_.store(State::kEnded);
  }
  own_bell_.ring();
  background_->loop.stop();
}

}  // namespace afdlink
