#include "afdlink/daemon/server/link.h"

#include "afdlink/base/bits.h"
#include "afdlink/base/random.h"

namespace afdlink {

Link::Link(std::unique_ptr<Channel> channel, Transport& transport, const Node& self, std::function<void()> on_change)
    : transport_(transport),
      self_(self),
      id_(random_id()),
      on_change_(std::move(on_change)),
      channel_(std::move(channel)) {
  channel_->open([this](const Message& message, auto&) { handle(message); },
                 [this](const std::string& reason) {
                   fail(reason);
                   std::function{on_change_}();
                 });
}

// ---- Set-up

void Link::dial(const Node& peer, std::span<const RailMask> rails, bool trial) {
  dialled_ = true;
  trial_ = trial;
  peer_ = peer.name;
  peer_incarnation_ = peer.incarnation;
  for (const RailMask mask : rails) {
    Path& path = paths_.emplace_back(Path{.offered = mask});
    attempt(path, [&] { path.data->connection = transport_.offer(mask); });
  }
  if (failure_.empty()) send_hello();
}

void Link::accept(const LinkHello& hello) {
  if (hello.node != self_.name) peer_ = hello.node;
  peer_incarnation_ = hello.incarnation;
  state_ = State::kConnecting;
  for (const std::string& address : hello.addresses) {
    Path& path = paths_.emplace_back();
    attempt(path, [&] { path.data->connection = transport_.answer(address); });
  }
  finish_setup();
}

void Link::on_answer(const LinkHello& hello) {
  if (state_ != State::kOffered || hello.addresses.size() != paths_.size()) throw InvalidArgument("unexpected hello");
  const std::optional<uid_t> user = channel_->peer_user();
  if (!user) throw Unavailable("the connection was closed");
  if (!is_operator(user)) throw Unavailable("the servers of a cluster must run as one user");
  if (hello.incarnation != peer_incarnation_) throw Unavailable("another server has taken its address");
  state_ = State::kConnecting;
  for (size_t i = 0; i < paths_.size(); ++i) {
    if (hello.addresses[i].empty()) give_up(paths_[i], fmt::format("on node '{}', {}", peer_, hello.trouble));
  }
  for (size_t i = 0; i < paths_.size() && failure_.empty(); ++i) {
    attempt(paths_[i], [&] { paths_[i].data->connection->confirm(hello.addresses[i]); });
  }
  if (failure_.empty()) finish_setup();  // The others were never tried, and must not take the blame.
}

void Link::finish_setup() {
  bool ready = true;
  for (Path& path : paths_) {
    if (!path.data->connection) continue;
    attempt(path, [&] {
      if (path.data->connection->ready()) return;
      if (age_ >= kSetupTimeout) throw Unavailable("its data connection was not set up in {} s", kSetupTimeout / 1s);
      ready = false;
    });
  }
  if (!ready && failure_.empty()) return;
  // The answering side writes nothing before it gets an offer, which the dialler makes only from here on.
  if (!dialled_) send_hello();
  state_ = State::kUp;
}

void Link::attempt(Path& path, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    give_up(path, error.what());
  }
}

void Link::give_up(Path& path, const std::string& reason) {
  path.data->connection.reset();
  unreachable_ |= path.offered;
  fail(reason);
}

void Link::send_hello() {
  LinkHello hello{self_.name, self_.incarnation, transport_.name(), {}, failure_, trial_};
  for (const Path& path : paths_)
    hello.addresses.push_back(path.data->connection ? path.data->connection->address() : "");
  send(hello);
}

// ---- In service

void Link::handle(const Message& message) {
  quiet_ = {};
  if (std::holds_alternative<Heartbeat>(message)) return;
  std::visit(
      Overloaded{[&](const LinkHello& hello) { on_answer(hello); }, [&](const MirrorOffer& offer) { on_offer(offer); },
                 [&](const MirrorWithdrawal& withdrawal) {
                   const auto found = orders_.find(withdrawal.mirror);
                   if (found != orders_.end()) found->second.order.ending = Notice::Type::kRetired;
                 },
                 [&](const Refusal& refusal) { fail(refusal.reason); }, kUnexpected},
      message);
  std::function{on_change_}();  // A copy, since it may destroy this link.
}

void Link::on_offer(const MirrorOffer& offer) {
  if (state_ == State::kOffered) throw InvalidArgument("a link starts with a hello");
  check_range("a mirror's connection", offer.connection, 0, std::ssize(paths_) - 1);
  const auto [entry, is_new] = orders_.try_emplace(offer.mirror);
  MirrorOffer& known = entry->second.order.offer;
  if (!is_new && (known.writer != offer.writer || known.reply_reader != offer.reply_reader ||
                  known.connection != offer.connection)) {
    throw InvalidArgument("a mirror cannot change its writer or its connection");
  }
  known = offer;
}

bool Link::tick(Nanos silence, Nanos patience) {
  age_ += kTick;
  quiet_ += kTick;
  if (quiet_ >= silence) fail("it is silent");
  if (!failure_.empty()) return false;
  if (age_ / kTick % kTicksPerHeartbeat == 0) send(Heartbeat{});
  if (state_ == State::kConnecting) {
    finish_setup();
    return up();
  }
  if (state_ != State::kUp) return false;
  for (Path& path : paths_) watch(path, patience);
  for (const int rail : SetBits(rails() & ~transport_.working_rails())) {
    const Rail lost = transport_.rails()[rail];
    fail(lost.name + " " + lost.trouble);
  }
  return false;
}

// Heartbeats say nothing of a data connection, and a device's own retries are not to be relied on: Soft-RoCE leaves a
// queue pair ready and mute for good if its interface goes down at the wrong moment.
void Link::watch(Path& path, Nanos patience) {
  const Connection& connection = *path.data->connection;
  const uint64_t finished = connection.writes_finished();
  const bool stuck = std::exchange(path.finished, finished) == finished && connection.writes_started() != finished;
  path.stalled = stuck ? path.stalled + kTick : 0s;
  if (path.stalled < patience) return;
  stalled_ = true;
  fail(fmt::format("a write has not finished in {} s", Seconds(patience).count()));
}

RailMask Link::rails() const {
  RailMask mask = 0;
  for (const Path& path : paths_) mask |= path.data->connection->rails();
  return mask;
}

LinkState Link::state() const {
  LinkState state{peer_, transport_.name()};
  const std::vector<Rail> all = transport_.rails();
  for (const int rail : SetBits(rails())) state.rails.push_back(all[rail].name);
  return state;
}

std::string Link::failure() const {
  for (const Path& path : paths_) {
    if (path.data->failed.load()) return path.data->connection->failure();
  }
  return failure_;
}

void Link::fail(const std::string& reason) {
  if (failure_.empty()) failure_ = reason;
}

}  // namespace afdlink
