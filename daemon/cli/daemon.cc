#include "afdlink/daemon/cli/daemon.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <csignal>

namespace afdlink::cli {

CpuClaim start_daemon(const DaemonFlags& flags, CpuRequest request) {
  spdlog::set_default_logger(spdlog::stderr_color_mt(request.owner));
  spdlog::set_level(spdlog::level::from_str(flags.log_level));
  (void)std::signal(SIGPIPE, SIG_IGN);
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {  // Each mirror takes two descriptors.
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }

  prepare_runtime_dir(flags.runtime_dir);
  request.runtime_dir = flags.runtime_dir;
  request.cpus = flags.cpus;
  CpuClaim claim(request, allowed_cores());
  if (claim.cores().empty()) {
    spdlog::warn("every core is claimed by another afdlink daemon; running without one");
  } else {
    spdlog::info("claimed CPU {}", format_cpu_list(claim.cpus()));
  }
  pin_this_thread(claim.cpus());
  return claim;
}

void announce_listening(const std::string& address) {
  fmt::print("listening on {}\n", address);
  (void)std::fflush(stdout);
}

}  // namespace afdlink::cli
