// Blocking requests, for tools. They throw the daemon's refusal, or Unavailable if no answer comes within five seconds.
#pragma once

#include <functional>
#include <string>

#include "afdlink/base/clock.h"
#include "afdlink/proto/cipher.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

Cluster query_scheduler(const std::string& address, const Message& request = StatusQuery{},
                        const Ciphers& ciphers = {});
// This one waits for 30 seconds.
Measurement survey_from(const Node& node, const Survey& survey, const Ciphers& ciphers);
// Those that hold a rank which is wanted.
std::vector<Node> nodes_holding(const Cluster& cluster,
                                const std::function<bool(const GroupState&, const Holder&)>& wanted);
// Asks all of them at once, and passes on what each says until `on_answer` returns false for it. Returns for each node
// why it did not get that far within `timeout`, or nothing if it did.
std::vector<std::string> ask_nodes(const std::vector<Node>& nodes, const Message& request, const Ciphers& ciphers,
                                   Nanos timeout, const std::function<bool(size_t node, const Message&)>& on_answer);
Traffic query_server(const std::string& socket_path);
void probe_server(const std::string& socket_path, int dma_buf, const std::string& pci = "");

}  // namespace afdlink
