// What the scheduler and server commands do alike.
#pragma once

#include "afdlink/base/cpu_claim.h"
#include "afdlink/daemon/cli/commands.h"

namespace afdlink::cli {

// Sets up logging, limits and the runtime directory.
void start_daemon(const DaemonFlags& flags, const std::string& name);
// Also moves this thread onto them.
CpuClaim claim_cores(const DaemonFlags& flags, CpuRequest request);

// Logs what the network can cause at any rate: a burst of 10 lines, and then one every 5 s that counts those left out.
std::function<void(const std::string&)> bounded_warnings();

// The one line that a daemon prints on standard output, for whoever started it.
void announce_listening(const std::string& address);

}  // namespace afdlink::cli
