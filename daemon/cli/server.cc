#include "afdlink/daemon/server/server.h"

#include <spdlog/spdlog.h>

#include <array>

#include "afdlink/daemon/cli/daemon.h"
#include "afdlink/daemon/server/poller_thread.h"
#include "afdlink/proto/socket_network.h"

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
  check_tcp_address(flags.host + ":0");
  const CpuClaim claim = start_daemon(
      flags, {.owner = "server " + node, .cores = allowed_cores().size() >= kPlentyOfCores ? 2 : 1, .from_top = true});

  const std::vector<int> poller_cpus = claim.cores().empty() ? std::vector<int>() : claim.cores().front().cpus;
  const std::string socket = flags.socket.empty() ? default_server_socket(flags.runtime_dir) : flags.socket;
  const auto [transport, why_not_verbs] = open_transport({flags.transport, flags.interface, flags.host});
  if (!why_not_verbs.empty()) spdlog::warn("using TCP instead of RDMA: {}", why_not_verbs);
  SocketNetwork network(flags.host);
  network.loop().stop_on_termination_signals();
  PollerThread poller(poller_cpus);
  Server server(network, *transport, poller,
                {flags.scheduler, node, socket, flags.host, format_cpu_list(claim.cpus()), flags.memory_per_user});
  pin_this_thread(std::span<const int>(claim.cpus()).subspan(poller_cpus.size()));
  announce_listening(socket);
  network.loop().run();
}

}  // namespace afdlink::cli
