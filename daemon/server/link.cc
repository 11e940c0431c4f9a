#include "afdlink/daemon/server/link.h"

#include "afdlink/base/random.h"

namespace afdlink {
namespace {

constexpr Nanos kHandshakeTimeout = 5s;

}  // namespace

Link::Link(EventLoop& loop, Fd socket, Transport& transport, const Node& self, const Node* peer, Callback on_change)
    : transport_(transport),
      self_(self),
      id_(random_id()),
      on_change_(std::move(on_change)),
      dialled_(peer != nullptr) {
  channel_.emplace(
      loop, std::move(socket), [this](Message& message, auto&) { handle(message); },
      [this](const std::string& reason) {
        if (failure_.empty()) failure_ = reason;
        Callback{on_change_}();
      });
  if (peer == nullptr) return;
  peer_ = peer->name;
  peer_incarnation_ = peer->incarnation;
  data_->connection = transport_.offer();
  send_hello();
}

std::string Link::failure() const {
  if (data_->failed.load()) return data_->connection->failure();
  if (failure_.empty() && !up_ && now() - started_ > kHandshakeTimeout) return "its handshake timed out";
  return failure_;
}

void Link::handle(Message& message) {
  std::visit(
      Overloaded{[&](const LinkHello& hello) { on_hello(hello); }, [&](const MirrorOffer& offer) { on_offer(offer); },
                 [&](const MirrorWithdrawal& withdrawal) {
                   const auto found = orders_.find(withdrawal.mirror);
                   if (found != orders_.end()) found->second.order.ending = Notice::Type::kRetired;
                 },
                 [&](const Refusal& refusal) { failure_ = refusal.reason; }, kUnexpected},
      std::as_const(message));
  Callback{on_change_}();  // A copy, since it may destroy this link.
}

void Link::on_hello(const LinkHello& hello) {
  if (up_) throw InvalidArgument("a link has one hello");
  check_name("the node's name", hello.node);
  if (hello.transport != transport_.name()) {
    throw Unavailable("nodes '{}' and '{}' use different transports; start both with the same --transport", self_.name,
                      hello.node);
  }
  if (dialled_) {
    if (hello.incarnation != peer_incarnation_) throw Unavailable("another server has taken its address");
    data_->connection->confirm(hello.address);
  } else {
    peer_ = hello.node;
    peer_incarnation_ = hello.incarnation;
    data_->connection = transport_.answer(hello.address);
    send_hello();
  }
  // The answering side writes nothing before it gets an offer, which the dialler makes only from here on.
  up_ = true;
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
