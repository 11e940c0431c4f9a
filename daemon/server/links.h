// Keeps one link to each server that this one needs, on the best rails that reach it. Of two servers, the one whose
// node name sorts first dials.
#pragma once

#include <list>
#include <map>

#include "afdlink/daemon/server/monitor/series.h"
#include "afdlink/daemon/server/roster.h"
#include "afdlink/daemon/server/route.h"
#include "afdlink/daemon/server/trials.h"
#include "afdlink/proto/sessions.h"

namespace afdlink {

class Links {
 public:
  // Gets the messages that are not about links. It may take the channel, after which it must not throw.
  using OnTool = std::function<void(const Message&, std::unique_ptr<Channel>&)>;

  Links(Network& network, std::vector<Transport*> transports, int pollers, const Node& self, const std::string& listen,
        std::function<void()> on_change, OnTool on_tool);

  const std::string& address() const { return listener_.address; }

  // Drops links that have failed or been replaced, and dials those that are missing. Returns whether it dropped any.
  bool maintain(const Roster& roster);
  // Returns whether a link has just come up, or a node become silent.
  bool tick(const Cluster& cluster);

  Link* find_up(const std::string& node);
  std::vector<Link*> all_up();
  bool is_silent(const std::string& node) const;
  // For error messages about a node that has no link.
  std::string why_down(const std::string& node) const;
  void add_series(SeriesList& series) const;

 private:
  // A connection that has yet to say what it is for.
  struct Caller : SessionBase {
    static bool introduced() { return false; }
  };
  // A node that is needed and has no link.
  struct Outage {
    std::string reason;
    Nanos length{};
    bool silent = false;
    bool may_dial = true;  // Once per tick.
  };
  struct Known {
    uint64_t incarnation = 0;
    std::vector<RailState> rails;  // Its and this node's, when they were last looked at.
    PeerRoute route;
  };

  void on_hello(Caller& caller, const LinkHello& hello);
  void on_survey(Caller& caller, const Survey& survey);
  void pass_on(Caller& caller, const Message& message);
  std::unique_ptr<Channel> take(Caller& caller);
  Transport& transport_named(const std::string& name) const;
  std::vector<Transport*> shared_with(const Node& peer) const;
  void follow(const Cluster& cluster);

  std::string reason_to_drop(std::list<Link>::const_iterator link, const Cluster& cluster) const;
  void learn_from(const Link& dropped, const std::string& reason, Nanos silence);
  void dial(const Node& peer);
  void seek_better(const Link& link, const Node& peer);
  void announce(const Link& link);
  void note_failure(const std::string& node, const std::string& reason);

  Network& network_;
  const std::vector<Transport*> transports_;
  const int pollers_;
  const Node& self_;
  const std::function<void()> on_change_;
  const OnTool on_tool_;
  uint64_t dials_ = 0;
  uint64_t drops_ = 0;
  uint64_t stalls_ = 0;
  uint64_t rail_trials_ = 0;
  std::list<Link> links_;  // Oldest first.
  std::map<std::string, Outage> outages_;
  std::map<std::string, Known> known_;  // Of the nodes that the scheduler lists.
  Trials trials_;
  Sessions<Caller> callers_;
  Network::Listener listener_;
};

}  // namespace afdlink
