// One link to another server: a control channel for the handshake and for mirror offers, and a data connection.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "afdlink/daemon/server/poller.h"
#include "afdlink/proto/channel.h"

namespace afdlink {

class Link {
 public:
  // A mirror that the peer has asked this server to feed.
  struct Order {
    FeedOrder order;
    std::shared_ptr<Feed> feed = std::make_shared<Feed>();
  };

  // With a `peer` this side has dialled. `on_change` is called when the link comes up, breaks, or gets an order.
  Link(EventLoop& loop, Fd socket, Transport& transport, const Node& self, const Node* peer, Callback on_change);

  uint64_t id() const { return id_; }
  const std::string& peer() const { return peer_; }  // Empty until an accepted link's hello.
  uint64_t peer_incarnation() const { return peer_incarnation_; }
  bool up() const { return up_ && failure().empty(); }
  // Why the link is of no more use; empty while it is.
  std::string failure() const;

  void send(const Message& message) { channel_->send(message); }
  const std::shared_ptr<DataConnection>& data() const { return data_; }
  std::map<uint64_t, Order>& orders() { return orders_; }

 private:
  void handle(Message& message);
  void on_hello(const LinkHello& hello);
  void on_offer(const MirrorOffer& offer);
  void send_hello();

  Transport& transport_;
  const Node& self_;
  const uint64_t id_;
  const Nanos started_ = now();
  const Callback on_change_;
  std::string peer_;
  uint64_t peer_incarnation_ = 0;
  const bool dialled_;
  bool up_ = false;
  std::string failure_;
  std::map<uint64_t, Order> orders_;  // By mirror.
  std::shared_ptr<DataConnection> data_ = std::make_shared<DataConnection>();
  std::optional<Channel> channel_;
};

}  // namespace afdlink
