#include "afdlink/daemon/server/server.h"

#include <array>

#include "afdlink/base/socket.h"
#include "afdlink/daemon/cli/daemon.h"

namespace afdlink::cli {
namespace {

// From this many cores up, the control thread gets one too, so that mapping memory never holds the poller up.
constexpr size_t kPlentyOfCores = 16;

std::string host_name() {
  std::array<char, 256> name{};
  checked(::gethostname(name.data(), name.size() - 1), "read the host name");
  return name.data();
}

}  // namespace

void run_server(const ServerFlags& flags) {
  const std::string node = flags.node.empty() ? host_name() : flags.node;
  check_name("the node's name", node);
  check_tcp_address(flags.scheduler);
  const CpuClaim claim = start_daemon(
      flags, {.owner = "server " + node, .cores = allowed_cores().size() >= kPlentyOfCores ? 2 : 1, .from_top = true});

  const std::vector<int> poller_cpus = claim.cores().empty() ? std::vector<int>() : claim.cores().front().cpus;
  const std::string socket = flags.socket.empty() ? default_server_socket(flags.runtime_dir) : flags.socket;
  EventLoop loop;
  loop.stop_on_termination_signals();
  Server server(loop, {.scheduler = flags.scheduler,
                       .node = node,
                       .socket = socket,
                       .transport = {.name = flags.transport, .interface = flags.interface},
                       .cpus = format_cpu_list(claim.cpus()),
                       .poller_cpus = poller_cpus});
  pin_this_thread(std::span<const int>(claim.cpus()).subspan(poller_cpus.size()));
  announce_listening(socket);
  loop.run();
}

}  // namespace afdlink::cli
