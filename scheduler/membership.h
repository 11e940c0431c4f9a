// Who holds each rank. A pure state machine: it takes events and a clock, and `advance` says what to tell the servers.
#pragma once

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
  // A claim that meets a holder waits this long, since word of the holder's exit may be on its way.
  static constexpr Nanos kPatience = 500ms;
  // A holder whose server has been away this long may be replaced. One that its restarted server has not claimed again
  // in this long is gone.
  static constexpr Nanos kSilence = 1s;

  struct Refused {
    std::string node;
    Refusal refusal;
  };
  struct Outcome {
    std::vector<Refused> refused;
    std::optional<Cluster> changed;
  };

  // Until `opens`, it only gathers what the servers knew before it started: it grants nothing new and tells nobody.
  Membership(std::string scheduler_cpus, Nanos opens) : scheduler_cpus_(std::move(scheduler_cpus)), opens_(opens) {}

  // These two throw if they are refused outright.
  void join(const Node& node, Nanos time);
  void claim(const std::string& node, Claim claim, Nanos time);

  void update(const Node& node);
  void disconnect(const std::string& node, Nanos time);
  void release(const std::string& node, uint64_t incarnation);

  Outcome advance(Nanos time);
  Cluster cluster() const;

 private:
  struct Seat {
    uint64_t incarnation;
    std::string node;
    std::optional<Nanos> unconfirmed_since;  // Set when its server goes away, until it is claimed again.
  };
  struct Deployment {
    Group spec;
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
    bool passes;  // It is an unconfirmed holder, which will be confirmed or displaced soon.
  };

  std::optional<Obstacle> try_grant(const Waiting& waiting, Nanos time);
  void forget_the_gone(Nanos time);

  std::string scheduler_cpus_;
  Nanos opens_;
  std::map<std::string, Member> members_;
  std::map<std::string, Deployment> groups_;
  std::vector<Waiting> waiting_;
  std::optional<Cluster> announced_;
};

}  // namespace afdlink
