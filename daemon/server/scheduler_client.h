// A server's connection to the scheduler, made again whenever it breaks or falls silent.
#pragma once

#include <set>

#include "afdlink/proto/network.h"

namespace afdlink {

class SchedulerClient {
 public:
  struct Handlers {
    std::function<void()> on_connect;  // The scheduler may know nothing, so tell it everything.
    std::function<void(const Cluster&)> on_cluster;
    std::function<void(const Refusal&)> on_rank_refused;
  };

  SchedulerClient(Network& network, std::string address, Handlers handlers)
      : network_(network), address_(std::move(address)), handlers_(std::move(handlers)) {}

  void connect();
  // Throws if the scheduler keeps refusing this server.
  void tick(Nanos silence);
  bool connected() const { return channel_ && trusted_; }
  uint64_t dials() const { return dials_; }
  // Dropped while there is no connection.
  void send(const Message& message) {
    if (channel_) channel_->send(message);
  }

 private:
  void handle(const Message& message);
  void lose(const std::string& reason);

  Network& network_;
  const std::string address_;
  const Handlers handlers_;
  std::unique_ptr<Channel> channel_;
  bool trusted_ = false;
  static constexpr size_t kMaxReasons = 8;
  std::set<std::string> reasons_;  // That have been logged since it was last reached.
  int64_t ticks_ = 0;
  uint64_t dials_ = 0;
  Nanos quiet_{};
  std::string refusal_;
  Nanos refused_for_{};
};

}  // namespace afdlink
