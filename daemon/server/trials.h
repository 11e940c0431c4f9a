// Links that live for one test transfer: to learn whether a rail is back, and for `afdlink doctor`.
#pragma once

#include <list>

#include "afdlink/daemon/server/gauge.h"
#include "afdlink/daemon/server/link.h"

namespace afdlink {

class Trials {
 public:
  using OnResult = std::function<void(const Measurement&)>;
  static constexpr size_t kMaxTrials = 64;  // At once.

  Trials(Network& network, const Node& self) : network_(network), self_(self) {}

  // It succeeds if any of the rails works. `on_result` is called once, perhaps from here.
  void start(const Node& peer, Transport& transport, RailMask rails, Gauge::Task task, OnResult on_result);
  void accept(std::unique_ptr<Channel> channel, Transport& transport, const LinkHello& hello);
  void tick(Nanos silence);

 private:
  struct Trial {
    Gauge::Task task;
    OnResult on_result;
    std::unique_ptr<Gauge> gauge;
    std::unique_ptr<Link> link;
  };

  Link& add(std::unique_ptr<Channel> channel, Transport& transport, Gauge::Task task, OnResult on_result);
  static std::optional<Measurement> advance(Trial& trial, Nanos silence);

  Network& network_;
  const Node& self_;
  std::list<Trial> trials_;
};

}  // namespace afdlink
