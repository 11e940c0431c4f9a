#include "afdlink/daemon/server/server.h"

#include <spdlog/spdlog.h>

#include <array>

#include "afdlink/daemon/cli/daemon.h"
#include "afdlink/daemon/cli/inline_listener.h"
#include "afdlink/daemon/cli/service.h"
#include "afdlink/daemon/server/metrics.h"
#include "afdlink/daemon/server/poller_threads.h"
#include "afdlink/proto/socket_network.h"

namespace afdlink::cli {
namespace {

// From this many cores up, the control thread gets one too, so that mapping memory never holds the poller up.
constexpr int kPlentyOfCores = 16;
constexpr int kCoresPerPoller = 8;  // The rest are the ranks'.

std::string host_name() {
  std::array<char, 256> name{};
  checked(::gethostname(name.data(), name.size() - 1), "read the host name");
  return name.data();
}

// In numbers, so that no peer has to look a name up.
struct Hosts {
  std::string bound;
  std::string advertised;
};

Hosts choose_hosts(const ServerFlags& flags, const Ciphers& ciphers) {
  HostPort::parse(flags.scheduler);
  const auto towards_scheduler = [&] {
    try {
      const Address scheduler(flags.scheduler);
      require_secret(scheduler, ciphers);
      return scheduler.source_host();
    } catch (const Unavailable& error) {
      throw Unavailable("{}; to start all the same, give this node's address with --host", error.what());
    }
  };
  const Address bound(flags.host.empty() ? towards_scheduler() : flags.host, 0);
  const Address advertised(!flags.advertise.empty() ? flags.advertise
                           : bound.is_wildcard()    ? towards_scheduler()
                                                    : bound.host(),
                           0);
  if (advertised.is_wildcard())
    throw InvalidArgument("nobody can dial {}; --advertise needs a real address", flags.advertise);
  require_secret(bound, ciphers);
  require_secret(advertised, ciphers);
  if (!ciphers) require_secret(Address(flags.scheduler), ciphers);
  return {bound.host(), advertised.host()};
}

int count_pollers(const ServerFlags& flags, int rails, int cores) {
  if (flags.pollers != 0) return std::min(flags.pollers, rails);
  const auto is_listed = [listed =
                              flags.cpus.empty() ? std::vector<int>() : parse_cpu_list(flags.cpus)](const Core& core) {
    return std::ranges::find_first_of(core.cpus, listed) != core.cpus.end();
  };
  const int spare = flags.cpus.empty() ? cores / kCoresPerPoller
                                       : static_cast<int>(std::ranges::count_if(allowed_cores(), is_listed)) - 1;
  return std::clamp(spare, 1, rails);
}

}  // namespace

void run_server(const ServerFlags& flags) {
  const std::string node = flags.node.empty() ? host_name() : flags.node;
  check_name("the node's name", node);
  const Ciphers ciphers = tls_with_secret(flags.secret_file);
  const Hosts hosts = choose_hosts(flags, ciphers);
  start_daemon(flags, "server " + node);

  const Transports transports =
      open_transports({.name = flags.transport,
                       .interfaces = flags.interfaces,
                       .verbs = flags.verbs,
                       .listen = {hosts.bound, static_cast<uint16_t>(flags.port == 0 ? 0 : flags.port + 1)},
                       .advertise = hosts.advertised,
                       .warn = bounded_warnings()});
  std::vector<Transport*> preferred(transports.size());
  std::ranges::transform(transports, preferred.begin(), &std::unique_ptr<Transport>::get);

  // Poller i serves rail i, and so takes a core near it.
  const std::vector<Rail> rails = preferred[0]->rails();
  const int cores = static_cast<int>(allowed_cores().size());
  const int pollers = count_pollers(flags, static_cast<int>(rails.size()), cores);
  CpuRequest request{.owner = "server " + node, .cores = pollers + (cores >= kPlentyOfCores ? 1 : 0), .from_top = true};
  for (int i = 0; i < pollers; ++i) request.near.push_back(rails[i].cpus);
  const CpuClaim claim = claim_cores(flags, request);
  std::vector<std::vector<int>> poller_cpus(pollers);
  std::vector<int> control_cpus;
  for (int i = 0; const Core& core : claim.cores()) {
    std::ranges::copy(core.cpus, std::back_inserter(i < pollers ? poller_cpus[i++] : control_cpus));
  }

  const std::string socket = flags.socket.empty() ? default_server_socket(flags.runtime_dir) : flags.socket;
  SocketNetwork network({ciphers, Address(hosts.bound, 0), bounded_warnings()});
  network.loop().stop_on_termination_signals();
  PollerThreads poller(poller_cpus);
  Server server(network, preferred, poller,
                {flags.scheduler, node, socket, HostPort{hosts.bound, flags.port}.text(), format_cpu_list(claim.cpus()),
                 flags.memory_per_user, hosts.advertised});
  const InlineListener inline_listener(network.loop(), socket);
  pin_this_thread(control_cpus);
  const MetricsEndpoint metrics(flags.metrics, network.loop(), server);  // Its threads keep off the pollers' cores too.
  announce_listening(socket);
  const Service service(network.loop(), socket, [&] {
    const std::optional<int> stalled = poller.find_stalled();
    return stalled ? fmt::format("poller {} has stalled", *stalled) : "";
  });
  network.loop().run();
}

}  // namespace afdlink::cli
