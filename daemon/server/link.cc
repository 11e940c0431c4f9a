#include "afdlink/daemon/server/link.h"

#include "afdlink/base/random.h"

namespace afdlink {

Link::Link(std::unique_ptr<Channel> channel, Transport& transport, const Node& self, const Node* peer,
           std::function<void()> on_change)
    : transport_(transport),
      self_(self),
      id_(random_id()),
      on_change_(std::move(on_change)),
      dialled_(peer != nullptr),
      channel_(std::move(channel)) {
  channel_->open([this](const Message& message, auto&) { handle(message); },
                 [this](const std::string& reason) {
                   if (failure_.empty()) failure_ = reason;
                   std::function{on_change_}();
                 });
  if (peer == nullptr) return;
  peer_ = peer->name;
  peer_incarnation_ = peer->incarnation;
  data_->connection = transport_.offer();
  send_hello();
}

void Link::tick(Nanos silence) {
  quiet_ += kTick;
  if (failure_.empty() && quiet_ >= silence) failure_ = "it is silent";
  if (up_ && ++ticks_ % kTicksPerHeartbeat == 0) send(Heartbeat{});
}

void Link::handle(const Message& message) {
  if (up_) quiet_ = {};
  if (std::holds_alternative<Heartbeat>(message)) return;
  std::visit(
      Overloaded{[&](const LinkHello& hello) { on_hello(hello); }, [&](const MirrorOffer& offer) { on_offer(offer); },
                 [&](const MirrorWithdrawal& withdrawal) {
                   const auto found = orders_.find(withdrawal.mirror);
                   if (found != orders_.end()) found->second.order.ending = Notice::Type::kRetired;
                 },
                 [&](const Refusal& refusal) { failure_ = refusal.reason; }, kUnexpected},
      message);
  std::function{on_change_}();  // A copy, since it may destroy this link.
}

void Link::on_hello(const LinkHello& hello) {
  if (up_) throw InvalidArgument("a link has one hello");
  if (!is_operator(channel_->peer_user())) throw Unavailable("the servers of a cluster must run as one user");
  check_name("the node's name", hello.node);
  if (hello.transport != transport_.name()) {
    throw Unavailable("nodes '{}' and '{}' use different transports; start both with the same --transport", self_.name,
                      hello.node);
  }
  if (dialled_) {
    if (hello.incarnation != peer_incarnation_) throw Unavailable("another server has taken its address");
    data_->connection->confirm(hello.address);
  } else {
    if (hello.node != self_.name) peer_ = hello.node;
    peer_incarnation_ = hello.incarnation;
    data_->connection = transport_.answer(hello.address);
    send_hello();
  }
  // The answering side writes nothing before it gets an offer, which the dialler makes only from here on.
  up_ = true;
  quiet_ = {};
}

void Link::on_offer(const MirrorOffer& offer) {
  if (!up_) throw InvalidArgument("a link starts with a hello");
  const auto [entry, is_new] = orders_.try_emplace(offer.mirror);
  MirrorOffer& known = entry->second.order.offer;
  if (!is_new && (known.writer != offer.writer || known.reply_reader != offer.reply_reader)) {
    throw InvalidArgument("a mirror cannot change its writer");
  }
  known = offer;
}

void Link::send_hello() {
  send(LinkHello{self_.name, self_.incarnation, transport_.name(), data_->connection->address()});
}

}  // namespace afdlink
