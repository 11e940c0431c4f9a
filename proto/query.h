// Blocking requests, for tools. They throw the daemon's refusal, or Unavailable if no answer comes within five seconds.
#pragma once

#include <string>

#include "afdlink/proto/cipher.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

Cluster query_scheduler(const std::string& address, const Message& request = StatusQuery{},
                        const Ciphers& ciphers = {});
// This one waits for 30 seconds.
Measurement survey_from(const Node& node, const Survey& survey, const Ciphers& ciphers);
Traffic query_server(const std::string& socket_path);
void probe_server(const std::string& socket_path, int dma_buf, const std::string& pci = "");

}  // namespace afdlink
