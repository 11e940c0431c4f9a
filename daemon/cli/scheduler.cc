#include "afdlink/scheduler/scheduler.h"

#include "afdlink/daemon/cli/daemon.h"
#include "afdlink/daemon/cli/service.h"
#include "afdlink/proto/socket_network.h"

namespace afdlink::cli {

void run_scheduler(const SchedulerFlags& flags) {
  const Ciphers ciphers = tls_with_secret(flags.secret_file);
  require_secret(Address(flags.listen), ciphers);
  start_daemon(flags, "scheduler");
  const CpuClaim claim = claim_cores(flags, {.owner = "scheduler"});
  SocketNetwork network({.ciphers = ciphers, .warn = bounded_warnings()});
  network.loop().stop_on_termination_signals();
  Scheduler scheduler(network, flags.listen, format_cpu_list(claim.cpus()),
                      std::chrono::round<std::chrono::milliseconds>(Seconds(flags.silence)));
  announce_listening(scheduler.address());
  const Service service(network.loop(), scheduler.address());
  network.loop().run();
}

}  // namespace afdlink::cli
