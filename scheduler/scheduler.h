// The sockets around Membership.
#pragma once

#include <list>
#include <memory>
#include <string>

#include "afdlink/proto/channel.h"
#include "afdlink/scheduler/membership.h"

namespace afdlink {

class Scheduler {
 public:
  Scheduler(EventLoop& loop, const std::string& listen, const std::string& cpus);

  std::string address() const;

 private:
  struct Session {
    std::unique_ptr<Channel> channel;
    std::string node;  // Empty until a server introduces itself.
  };

  void accept(Fd socket);
  void handle(Session& session, Message& message);
  void register_node(Session& session, const Node& node);
  void advance();

  EventLoop& loop_;
  Membership membership_;
  std::list<Session> sessions_;
  Acceptor acceptor_;
  Ticker ticker_;
};

}  // namespace afdlink
