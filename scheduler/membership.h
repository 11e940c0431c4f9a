// Who holds each rank. A pure state machine: it takes events and a clock, and `advance` says what to tell the servers.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "afdlink/base/clock.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

class Membership {
 public:
  static constexpr int kMaxNodes = 1024;
  static constexpr int kMaxGroups = 256;
  static constexpr int kMaxGroupsPerUser = 64;
  static constexpr size_t kRememberedFences = 4096;
  // A claim waits this much longer than it takes a frozen holder to become suspect, and a different spec waits this
  // long, since word of an exit may be on its way.
  static constexpr Nanos kPatience = 500ms;

  struct Options {
    std::string scheduler_cpus;
    // Until then, it only gathers what the servers knew before it started: it grants nothing new and tells nobody.
    Nanos opens{};
    Nanos silence = 1s;
  };
  struct Refused {
    std::string node;
    Refusal refusal;
  };
  struct Outcome {
    std::vector<Refused> refused;
    std::optional<Cluster> changed;
  };

  explicit Membership(Options options) : options_(std::move(options)) {}

  // These three throw if they are refused outright. With `user`, a drain sees only that user's groups.
  void join(const Node& node, Nanos time);
  void claim(const std::string& node, Claim claim, Nanos time);
  void drain(const Drain& drain, std::optional<uint32_t> user, uint64_t id, Nanos time);

  void update(const Node& node);
  void disconnect(const std::string& node, Nanos last_heard);
  void report(const std::string& node, const Report& report);
  void release(const std::string& node, uint64_t incarnation);

  Outcome advance(Nanos time);
  Cluster cluster(Nanos time, std::optional<uint32_t> user = {}) const;

 private:
  struct Seat {
    Holder holder;                           // Its `suspect` is what its server has reported.
    std::optional<Nanos> unconfirmed_since;  // Set when its server goes away, until it is claimed again.
  };
  struct Deployment {
    Group spec;
    uint32_t user = 0;
    std::map<std::pair<Role, int>, Seat> seats;
  };
  struct Member {
    Node node;
    Nanos joined;
  };
  struct Waiting {
    std::string node;
    Claim claim;
    Nanos since;
  };
  struct Obstacle {
    Refusal refusal;
    Nanos patience;
  };

  bool is_suspect(const Seat& seat, Nanos time) const;
  std::optional<Obstacle> try_grant(const Waiting& waiting, Nanos time, Outcome& outcome);
  std::optional<Obstacle> enter_group(const Claim& claim, Nanos time, Outcome& outcome);
  void fence(const Seat& seat, Outcome& outcome);
  void check_replicas_remain(const Deployment& group, const Drain& drain, Nanos time) const;
  void forget_the_gone(Nanos time);

  const Options options_;
  std::map<std::string, Member> members_;
  std::map<std::string, Deployment> groups_;
  std::vector<Waiting> waiting_;
  std::deque<uint64_t> fenced_;  // Incarnations that have been replaced, and may not come back.
  std::optional<Cluster> announced_;
};

}  // namespace afdlink
