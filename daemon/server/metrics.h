#pragma once

#include "afdlink/base/event_loop.h"
#include "afdlink/daemon/server/server.h"

namespace afdlink {

class MetricsEndpoint {
 public:
  // An empty address serves nothing.
  MetricsEndpoint(const std::string& address, EventLoop& /*loop*/, Server& /*server*/) {
    if (!address.empty()) throw Unavailable("metrics are not implemented");
  }
};

}  // namespace afdlink
