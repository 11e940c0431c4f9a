// What the scheduler and server commands do alike.
#pragma once

#include "afdlink/base/cpu_claim.h"
#include "afdlink/daemon/cli/commands.h"

namespace afdlink::cli {

// Sets up logging and the runtime directory, claims cores, and moves this thread onto them.
CpuClaim start_daemon(const DaemonFlags& flags, CpuRequest request);

// The one line that a daemon prints on standard output, for whoever started it.
void announce_listening(const std::string& address);

}  // namespace afdlink::cli
