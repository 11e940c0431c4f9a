// One link to another server: a control channel for the handshake and for mirror offers, and a data connection.
#pragma once

#include <map>
#include <memory>

#include "afdlink/daemon/server/poller.h"
#include "afdlink/proto/network.h"

namespace afdlink {

class Link {
 public:
  // A mirror that the peer has asked this server to feed.
  struct Order {
    FeedOrder order;
    std::shared_ptr<Feed> feed = std::make_shared<Feed>();
  };

  // With a `peer` this side has dialled. `on_change` is called when the link comes up, breaks, or gets an order.
  Link(std::unique_ptr<Channel> channel, Transport& transport, const Node& self, const Node* peer,
       std::function<void()> on_change);

  uint64_t id() const { return id_; }
  // Empty until an accepted link's hello. A server with two domains dials itself, and that link's accepted end, which
  // only feeds, stays nameless.
  const std::string& peer() const { return peer_; }
  uint64_t peer_incarnation() const { return peer_incarnation_; }
  bool up() const { return up_ && failure().empty(); }
  // Why the link is of no more use; empty while it is.
  std::string failure() const { return data_->failed.load() ? data_->connection->failure() : failure_; }
  Nanos quiet() const { return quiet_; }

  void tick(Nanos silence);
  void send(const Message& message) { channel_->send(message); }
  const std::shared_ptr<DataConnection>& data() const { return data_; }
  std::map<uint64_t, Order>& orders() { return orders_; }

 private:
  void handle(const Message& message);
  void on_hello(const LinkHello& hello);
  void on_offer(const MirrorOffer& offer);
  void send_hello();

  Transport& transport_;
  const Node& self_;
  const uint64_t id_;
  const std::function<void()> on_change_;
  const bool dialled_;
  std::string peer_;
  uint64_t peer_incarnation_ = 0;
  bool up_ = false;
  std::string failure_;
  int64_t ticks_ = 0;
  Nanos quiet_{};
  std::map<uint64_t, Order> orders_;  // By mirror.
  std::shared_ptr<DataConnection> data_ = std::make_shared<DataConnection>();
  std::unique_ptr<Channel> channel_;
};

}  // namespace afdlink
