// Keeps one link to each server that this one needs. Of two servers, the one whose node name sorts first dials.
#pragma once

#include <list>
#include <map>

#include "afdlink/daemon/server/link.h"
#include "afdlink/daemon/server/roster.h"

namespace afdlink {

class Links {
 public:
  Links(EventLoop& loop, Transport& transport, const Node& self, const std::string& host, Callback on_change);

  std::string address() const;

  // Drops links that have failed or been replaced, and dials those that are missing. Returns whether it dropped any.
  bool maintain(const Roster& roster);

  Link* find_up(const std::string& node);
  std::vector<Link*> all_up();
  // For error messages about a node that has no link.
  std::string why_down(const std::string& node) const;

 private:
  struct Setback {
    std::string reason;
    Nanos retry_at{};
  };

  std::string reason_to_drop(std::list<Link>::const_iterator link, const Cluster& cluster) const;
  void dial(const Node& peer);
  void note_setback(const std::string& node, const std::string& reason);

  EventLoop& loop_;
  Transport& transport_;
  const Node& self_;
  const Callback on_change_;
  std::list<Link> links_;  // Oldest first.
  std::map<std::string, Setback> setbacks_;
  Acceptor acceptor_;
};

}  // namespace afdlink
