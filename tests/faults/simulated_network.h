// A Network in which nothing happens until the simulation says so.
#pragma once

#include <deque>
#include <map>
#include <random>

#include "afdlink/proto/network.h"

namespace afdlink::test {

using Random = std::mt19937_64;

// One process's view of it.
class SimulatedNetwork final : public Network {
 public:
  // What the processes share.
  struct World {
    Random& random;
    std::map<std::string, std::weak_ptr<std::function<void(std::unique_ptr<Channel>)>>> listeners;
    std::map<std::string, SimulatedNetwork*> owners;
    int next_port = 1;
  };

  explicit SimulatedNetwork(World& world) : world_(world) {}

  std::unique_ptr<Channel> dial(Scope scope, const std::string& address) override;
  Listener listen(Scope scope, const std::string& address,
                  std::function<void(std::unique_ptr<Channel>)> on_channel) override;
  Subscription every(Nanos period, std::function<void()> callback) override;
  Subscription when_signalled(int eventfd, std::function<void()> callback) override;

  // Handles one waiting event, chosen at random. Returns false if there was none.
  bool step();
  void tick();
  // One of its connections between machines silently stops carrying anything, for good.
  void cut_a_connection();

 private:
  struct End;
  class SimulatedChannel;

  World& world_;
  std::vector<std::weak_ptr<End>> ends_;
  std::deque<std::pair<std::string, std::unique_ptr<Channel>>> backlog_;
  std::weak_ptr<std::function<void()>> ticker_;
  int eventfd_ = -1;
  std::weak_ptr<std::function<void()>> on_signal_;
};

}  // namespace afdlink::test
