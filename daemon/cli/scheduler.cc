#include "afdlink/scheduler/scheduler.h"

#include "afdlink/daemon/cli/daemon.h"
#include "afdlink/proto/socket_network.h"

namespace afdlink::cli {

void run_scheduler(const SchedulerFlags& flags) {
  check_tcp_address(flags.listen);
  const CpuClaim claim = start_daemon(flags, {.owner = "scheduler"});
  SocketNetwork network;
  network.loop().stop_on_termination_signals();
  Scheduler scheduler(network, flags.listen, format_cpu_list(claim.cpus()),
                      std::chrono::round<std::chrono::milliseconds>(Seconds(flags.silence)));
  announce_listening(scheduler.address());
  network.loop().run();
}

}  // namespace afdlink::cli
