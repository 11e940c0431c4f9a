// One link to another server: a control channel for the handshake and for mirror offers, and a data connection for each
// of the dialler's pollers.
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
  struct Path {
    std::shared_ptr<DataConnection> data = std::make_shared<DataConnection>();
    RailMask offered = 0;
    uint64_t finished = 0;  // Its count of writes at the last tick,
    Nanos stalled{};        // and for how long others have waited behind that one.
  };

  static constexpr Nanos kSetupTimeout = 8s;

  // `on_change` is called when the link comes up, breaks, or gets an order, except from `tick`.
  Link(std::unique_ptr<Channel> channel, Transport& transport, const Node& self, std::function<void()> on_change);
  // One of these two comes next. `rails` has those of each data connection.
  void dial(const Node& peer, std::span<const RailMask> rails, bool trial);
  void accept(const LinkHello& hello);

  uint64_t id() const { return id_; }
  // A server with two domains dials itself, and that link's accepted end, which only feeds, is nameless.
  const std::string& peer() const { return peer_; }
  uint64_t peer_incarnation() const { return peer_incarnation_; }
  bool dialled() const { return dialled_; }
  Transport& transport() const { return transport_; }
  bool up() const { return state_ == State::kUp && failure().empty(); }
  RailMask rails() const;  // These two, once it is up.
  LinkState state() const;
  Nanos age() const { return age_; }
  Nanos quiet() const { return quiet_; }

  // Why the link is of no more use; empty while it is.
  std::string failure() const;
  // If it failed because these could not be set up.
  RailMask unreachable() const { return unreachable_; }
  bool stalled() const { return stalled_; }

  // A data connection fails if it finishes none of its writes for `patience`. Returns whether the link has come up.
  bool tick(Nanos silence, Nanos patience);
  void send(const Message& message) { channel_->send(message); }
  const std::vector<Path>& paths() const { return paths_; }
  std::map<uint64_t, Order>& orders() { return orders_; }

  bool announced = false;  // For whoever logs it.

 private:
  enum class State : uint8_t { kOffered, kConnecting, kUp };

  void handle(const Message& message);
  void on_answer(const LinkHello& hello);
  void on_offer(const MirrorOffer& offer);
  void send_hello();
  // Runs a step of a data connection's set-up, and gives that connection up if it throws.
  void attempt(Path& path, const std::function<void()>& step);
  void give_up(Path& path, const std::string& reason);
  void finish_setup();
  void watch(Path& path, Nanos patience);
  void fail(const std::string& reason);

  Transport& transport_;
  const Node& self_;
  const uint64_t id_;
  const std::function<void()> on_change_;
  bool dialled_ = false;
  bool trial_ = false;
  std::string peer_;
  uint64_t peer_incarnation_ = 0;
  State state_ = State::kOffered;
  std::string failure_;
  RailMask unreachable_ = 0;
  bool stalled_ = false;
  Nanos age_{};
  Nanos quiet_{};
  std::map<uint64_t, Order> orders_;  // By mirror.
  std::vector<Path> paths_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace afdlink
