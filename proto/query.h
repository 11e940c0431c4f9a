// Blocking status queries, for tools. They throw Unavailable if no answer comes within five seconds.
#pragma once

#include <string>

#include "afdlink/proto/messages.h"

namespace afdlink {

Cluster query_scheduler(const std::string& address);
Traffic query_server(const std::string& socket_path);

}  // namespace afdlink
