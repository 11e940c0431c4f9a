// Serves Prometheus. Scrapers have threads of their own, and all that one can make the control thread do is take a
// snapshot, five times a second at most.
#pragma once

#include "afdlink/base/event_loop.h"
#include "afdlink/daemon/server/server.h"

namespace afdlink {

class MetricsEndpoint {
 public:
  // An empty address serves nothing.
  MetricsEndpoint(const std::string& address, EventLoop& loop, const Server& server);
  ~MetricsEndpoint();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace afdlink
