#include "afdlink/scheduler/scheduler.h"

#include "afdlink/base/socket.h"
#include "afdlink/daemon/cli/daemon.h"

namespace afdlink::cli {

void run_scheduler(const SchedulerFlags& flags) {
  check_tcp_address(flags.listen);
  const CpuClaim claim = start_daemon(flags, {.owner = "scheduler"});
  EventLoop loop;
  loop.stop_on_termination_signals();
  Scheduler scheduler(loop, flags.listen, format_cpu_list(claim.cpus()));
  announce_listening(scheduler.address());
  loop.run();
}

}  // namespace afdlink::cli
