// Blocking requests, for tools. They throw the daemon's refusal, or Unavailable if no answer comes within five seconds.
#pragma once

#include <string>

#include "afdlink/proto/messages.h"

namespace afdlink {

Cluster query_scheduler(const std::string& address, const Message& request = StatusQuery{});
Traffic query_server(const std::string& socket_path);
void probe_server(const std::string& socket_path, int dma_buf);

}  // namespace afdlink
