// The connections around Membership.
#pragma once

#include <string>

#include "afdlink/proto/sessions.h"
#include "afdlink/scheduler/membership.h"

namespace afdlink {

class Scheduler {
 public:
  Scheduler(Network& network, const std::string& listen, const std::string& cpus, Nanos silence);

  const std::string& address() const { return listener_.address; }

 private:
  struct Session : SessionBase {
    bool introduced() const { return !node.empty(); }

    std::string node;  // Empty unless it is a server's.
    uint64_t incarnation = 0;
  };

  void handle(Session& session, const Message& message);
  void register_node(Session& session, const Node& node);
  void on_end(const Session& session, const std::string& reason);
  void tick();
  void advance();

  const Nanos silence_;
  Nanos time_{};           // Counts ticks, so it stands still while this process does.
  int announcements_ = 0;  // Since the last tick.
  Membership membership_;
  Sessions<Session> sessions_;
  Network::Listener listener_;
  Subscription ticker_;
};

}  // namespace afdlink
