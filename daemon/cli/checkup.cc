#include "afdlink/daemon/cli/checkup.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "afdlink/base/bits.h"
#include "afdlink/base/error.h"
#include "afdlink/transport/verbs/transport.h"

namespace afdlink {
namespace {

using Level = Finding::Level;
using enum Level;
using Findings = std::vector<Finding>;

std::optional<uint64_t> memlock_limit() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> capabilities{};
  const bool exempt =
      ::syscall(SYS_capget, &header, capabilities.data()) == 0 && (capabilities[0].effective & bit(CAP_IPC_LOCK)) != 0;
  rlimit limit{};
  checked(::getrlimit(RLIMIT_MEMLOCK, &limit), "read the memlock limit");
  return exempt || limit.rlim_cur == RLIM_INFINITY ? std::nullopt : std::optional(limit.rlim_cur);
}

std::vector<Machine::Gpu> locate_gpus(std::vector<PortInfo> ports) {
  std::erase_if(ports, [](const PortInfo& port) { return !port.active; });
  ports.resize(std::min<size_t>(ports.size(), 32));
  std::vector<std::string> addresses(ports.size());
  std::ranges::transform(ports, addresses.begin(), &PortInfo::pci);
  const Topology topology(Topology::Detail::kDevices);
  std::vector<Machine::Gpu> gpus;
  for (const std::string& address : topology.gpus()) {
    Machine::Gpu& gpu = gpus.emplace_back(Machine::Gpu{address});
    for (const int index : SetBits(topology.nearest(addresses, {address}))) {
      gpu.nearest_ports.push_back(ports[index].name());
      gpu.shares_a_switch = topology.share_a_switch(address, addresses[index]);
    }
  }
  return gpus;
}

void examine_gids(const PortInfo& port, const std::string& interface, Findings& findings) {
  const std::vector<Gid> gids = usable_gids(port);
  const std::string give_an_address = fmt::format("give it an address: ip address add ADDRESS/BITS dev {}", interface);
  if (gids.empty()) {
    findings.push_back({kError, "gid", port.name() + " has no RoCE v2 GID",
                        port.gids.empty() ? give_an_address : "enable RoCE v2 in the NIC's firmware and driver"});
  } else if (!port.infiniband && gids[0].is_link_local()) {
    findings.push_back(
        {kWarning, "gid", port.name() + " has only a link-local address, which no router passes on", give_an_address});
  } else {
    findings.push_back({kOk, "gid", fmt::format("{} prefers GID {}, {}", port.name(), gids[0].index, gids[0].text())});
  }
}

void examine_port(const PortInfo& port, const std::string& trouble, Level if_down, Findings& findings) {
  const std::string name = port.name();
  const std::string interface = port.interfaces.empty() ? "INTERFACE" : port.interfaces[0];
  if (!port.unopened.empty()) {
    return findings.push_back(
        {kError, "permissions", fmt::format("{}: {}", port.device, port.unopened),
         "let this user read and write /dev/infiniband/uverbs*, and pass those devices into a container"});
  }
  if (!port.active) {
    return findings.push_back({if_down, "link", name + " is down",
                               port.infiniband
                                   ? "check its cable, and that a subnet manager runs: sminfo"
                                   : fmt::format("check its cable, and run: ip link set {} up", interface)});
  }
  findings.push_back(
      {kOk, "link",
       fmt::format("{} is active: {}, {:g} Gb/s{}{}", name, port.infiniband ? "InfiniBand" : "RoCE on " + interface,
                   port.gbit_per_s, port.bonded_ports > 1 ? fmt::format(", a bond of {}", port.bonded_ports) : "",
                   trouble.empty() ? "" : fmt::format("; it {}, so it stands by", trouble))});
  examine_gids(port, interface, findings);
  if (port.mtu >= port.largest_mtu)
    return findings.push_back({kOk, "mtu", fmt::format("{} has an MTU of {}", name, port.mtu)});
  findings.push_back(
      {kWarning, "mtu", fmt::format("{} has an MTU of {}, and could have {}", name, port.mtu, port.largest_mtu),
       port.infiniband ? "raise it in the subnet manager's partition"
                       : fmt::format("raise it on the switches, and then: ip link set {} mtu 4200", interface)});
}

void examine_rdma(const Machine& machine, Findings& findings) {
  if (machine.ports.empty()) {
    return findings.push_back({kWarning, "devices", machine.why_no_ports + ", so links will use TCP",
                               "if it has an RDMA NIC, load its driver and ib_uverbs, install ibverbs-providers, and "
                               "pass /dev/infiniband into a container"});
  }
  std::vector<PortInfo> usable = machine.ports;
  for (PortInfo& port : usable) port.gids = usable_gids(port);
  const std::vector<std::string> troubles = port_troubles(usable, false);
  // A spare port is often left without a cable.
  const Level if_down = std::ranges::any_of(machine.ports, &PortInfo::active) ? kWarning : kError;
  for (size_t i = 0; i < usable.size(); ++i) examine_port(machine.ports[i], troubles[i], if_down, findings);

  if (!machine.memlock_bytes) return findings.push_back({kOk, "memlock", "there is no limit"});
  findings.push_back(
      {kError, "memlock",
       fmt::format("the limit is {} bytes, and every block and mirror counts against it, once for each port",
                   *machine.memlock_bytes),
       "ulimit -l unlimited; for a service, LimitMEMLOCK=infinity; for a container, --ulimit memlock=-1"});
}

void examine_gpus(const Machine& machine, Findings& findings) {
  for (const Machine::Gpu& gpu : machine.gpus) {
    if (gpu.nearest_ports.empty()) continue;
    const std::string nearest = fmt::format("GPU {} is nearest to {}", gpu.pci, fmt::join(gpu.nearest_ports, ", "));
    findings.push_back(gpu.shares_a_switch
                           ? Finding{kOk, "locality", nearest + ", behind one PCIe switch"}
                           : Finding{kWarning, "locality", nearest + ", and only through a CPU",
                                     "put a NIC on that GPU's PCIe switch, or bring up the one that is there"});
  }
  for (const PortInfo& port : machine.ports) {
    if (!port.active) continue;
    if (port.dma_buf || machine.gpus.empty()) {
      findings.push_back(
          {kOk, "dma-buf",
           port.name() + (port.dma_buf ? " takes dma-bufs" : " takes no dma-bufs, which only GPUs need")});
    } else {
      findings.push_back({kWarning, "dma-buf",
                          port.name() + " takes no dma-bufs, so GPU ranks' blocks will be in host memory",
                          "use Linux 5.12 or later, a NIC driver that has them, and NVIDIA's open kernel modules"});
    }
  }
}

}  // namespace

Machine inspect_this_machine() {
  Machine machine{.memlock_bytes = memlock_limit()};
  try {
    machine.ports = find_rdma_ports();
  } catch (const Unavailable& error) {
    machine.why_no_ports = error.what();
  }
  machine.gpus = locate_gpus(machine.ports);
  std::ifstream("/sys/devices/system/cpu/isolated") >> machine.isolated_cpus;
  return machine;
}

std::vector<Finding> examine(const Machine& machine) {
  Findings findings;
  examine_rdma(machine, findings);
  examine_gpus(machine, findings);
  findings.push_back(machine.isolated_cpus.empty()
                         ? Finding{kWarning, "cores", "no CPU is isolated, so other tasks can hold a poller up",
                                   "boot with isolcpus=LIST nohz_full=LIST, and start the server under taskset -c LIST"}
                         : Finding{kOk, "cores",
                                   fmt::format("CPUs {0} are isolated; start the server under taskset -c {0}",
                                               machine.isolated_cpus)});
  return findings;
}

}  // namespace afdlink
