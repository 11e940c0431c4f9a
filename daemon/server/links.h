// Keeps one link to each server that this one needs. Of two servers, the one whose node name sorts first dials.
#pragma once

#include <list>
#include <map>

#include "afdlink/daemon/server/link.h"
#include "afdlink/daemon/server/roster.h"

namespace afdlink {

class Links {
 public:
  Links(Network& network, Transport& transport, const Node& self, const std::string& host,
        std::function<void()> on_change);

  const std::string& address() const { return listener_.address; }

  // Drops links that have failed or been replaced, and dials those that are missing. Returns whether it dropped any.
  bool maintain(const Roster& roster);
  // Returns whether a node has just become silent.
  bool tick(Nanos silence);

  Link* find_up(const std::string& node);
  std::vector<Link*> all_up();
  bool is_silent(const std::string& node) const;
  // For error messages about a node that has no link.
  std::string why_down(const std::string& node) const;

 private:
  // A node that is needed and has no link.
  struct Outage {
    std::string reason;
    Nanos length{};
    bool silent = false;
    bool may_dial = true;  // Once per tick.
  };

  std::string reason_to_drop(std::list<Link>::const_iterator link, const Cluster& cluster) const;
  void dial(const Node& peer);
  void note_failure(const std::string& node, const std::string& reason);

  Network& network_;
  Transport& transport_;
  const Node& self_;
  const std::function<void()> on_change_;
  std::list<Link> links_;  // Oldest first.
  std::map<std::string, Outage> outages_;
  Network::Listener listener_;
};

}  // namespace afdlink
