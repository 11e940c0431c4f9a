#include <poll.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "afdlink/base/socket.h"
#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/local_cluster.h"

namespace afdlink::cli {

LocalClusterOptions cluster_options(const ClusterFlags& flags) {
  return {.executable = std::filesystem::read_symlink("/proc/self/exe"),
          .nodes = flags.nodes,
          .transport = flags.transport,
          .interfaces = flags.interfaces,
          .hosts = flags.hosts,
          .namespaces = flags.namespaces};
}

void run_up(const UpFlags& flags) {
  const Interruption interruption;
  LocalClusterOptions options = cluster_options(flags);
  options.log_level = flags.log_level;
  if (!flags.private_cluster) {
    options.port = HostPort::parse(kDefaultScheduler).port;
    options.runtime_dir = default_runtime_dir();
    options.first_socket = default_server_socket(options.runtime_dir);
  }
  LocalCluster cluster(options);

  if (flags.json) {
    fmt::print("{}\n",
               nlohmann::json{{"scheduler", cluster.scheduler_address()}, {"sockets", cluster.sockets()}}.dump());
  } else {
    fmt::print("scheduler  {}\n", cluster.scheduler_address());
    if (!cluster.secret_file().empty()) fmt::print("secret     {}\n", cluster.secret_file());
    for (int node = 0; node < flags.nodes; ++node) fmt::print("node{:<6} {}\n", node, cluster.sockets()[node]);
    fmt::print("Press Ctrl-C to stop.\n");
  }
  (void)std::fflush(stdout);

  // Asking for no event reports only a hang-up.
  const auto abandoned = [&] { return flags.private_cluster && await_fd(STDOUT_FILENO, 0, 0s); };
  const auto has_ended = [](ChildProcess& process) {
    const std::optional<int> status = process.exit_status();
    if (status)
      fmt::print(stderr, "afdlink: process {} ended with status {}; starting it again\n", process.pid(), *status);
    return status.has_value();
  };
  while (!interruption.wait(100ms) && !abandoned()) {
    if (has_ended(cluster.scheduler())) cluster.start_scheduler();
    for (int node = 0; node < flags.nodes; ++node) {
      if (has_ended(cluster.server(node))) cluster.start_server(node);
    }
  }
}

}  // namespace afdlink::cli
