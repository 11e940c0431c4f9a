#include "afdlink/transport/verbs/port.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "afdlink/transport/verbs/transport.h"

namespace afdlink {
namespace {

namespace fs = std::filesystem;
using Context = VerbsHandle<ibv_context, ibv_close_device>;

class Devices {
 public:
  Devices() : list_(ibv_get_device_list(&count_)) {
    if (list_ == nullptr || count_ == 0) throw Unavailable("this machine has no RDMA device");
  }
  ibv_device** begin() const { return list_.get(); }
  ibv_device** end() const { return list_.get() + count_; }

 private:
  int count_ = 0;
  VerbsHandle<ibv_device*, ibv_free_device_list> list_;
};

// A GID does not say how long its subnet's prefix is, but the interface's address that it stands for does.
int subnet_bits(const Gid& gid) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) < 0) return 128;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(first, ::freeifaddrs);
  const size_t size = gid.is_ipv4() ? 4 : 16;
  const size_t offset = gid.is_ipv4() ? offsetof(sockaddr_in, sin_addr) : offsetof(sockaddr_in6, sin6_addr);
  const auto bytes = [&](const sockaddr* address) {
    return std::span(reinterpret_cast<const uint8_t*>(address) + offset, size);
  };
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != (gid.is_ipv4() ? AF_INET : AF_INET6) ||
        !std::ranges::equal(bytes(entry->ifa_addr), std::span(gid.bytes).last(size))) {
      continue;
    }
    int bits = 128;
    for (const uint8_t byte : bytes(entry->ifa_netmask)) bits -= 8 - std::popcount(byte);
    return bits;
  }
  return 128;
}

std::vector<Gid> read_gids(ibv_context* context, int number, int table_length) {
  std::vector<Gid> gids;
  for (int index = 0; index < table_length; ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(context, number, index, &entry, 0) != 0) continue;  // Tables have gaps.
    std::array<char, IF_NAMESIZE> interface {};
    ::if_indextoname(entry.ndev_ifindex, interface.data());
    Gid& gid =
        gids.emplace_back(Gid{.index = index, .bytes = std::to_array(entry.gid.raw), .interface = interface.data()});
    if (entry.gid_type == IBV_GID_TYPE_IB) {
      gid.type = Gid::Type::kInfiniBand;
    } else {
      gid.type = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? Gid::Type::kRoceV2 : Gid::Type::kRoceV1;
      gid.subnet_bits = subnet_bits(gid);
    }
  }
  return gids;
}

void read_sysfs(PortInfo& info) {
  const fs::path device = fs::path("/sys/class/infiniband") / info.device;
  std::ifstream(device / "ports" / std::to_string(info.number) / "rate") >> info.gbit_per_s;
  std::error_code absent;
  info.pci = fs::canonical(device / "device", absent).filename();
  for (const auto& interface : fs::directory_iterator(device / "device" / "net", absent)) {
    if (info.infiniband) info.interfaces.push_back(interface.path().filename());  // A RoCE port's are in its GIDs.
  }
  for (const Gid& gid : info.gids) {
    if (gid.interface.empty() || std::ranges::count(info.interfaces, gid.interface) != 0) continue;
    info.interfaces.push_back(gid.interface);
    std::ifstream members(fs::path("/sys/class/net") / gid.interface / "bonding" / "slaves");
    info.bonded_ports =
        std::max<int>(info.bonded_ports, std::distance(std::istream_iterator<std::string>(members), {}));
  }
}

// A port that cannot be queried is taken to be down.
PortInfo describe(ibv_context* context, int number, ibv_port_attr& attributes) {
  PortInfo info{.device = ibv_get_device_name(context->device), .number = number};
  if (ibv_query_port(context, number, &attributes) != 0) return info;
  info.active = attributes.state == IBV_PORT_ACTIVE;
  info.infiniband = attributes.link_layer != IBV_LINK_LAYER_ETHERNET;
  info.mtu = 128 << attributes.active_mtu;
  info.largest_mtu = 128 << attributes.max_mtu;
  info.gids = read_gids(context, number, attributes.gid_tbl_len);
  read_sysfs(info);
  return info;
}

// A driver that knows dma-bufs gets as far as refusing the descriptor.
bool takes_dma_bufs(ibv_context* context) {
  const VerbsHandle<ibv_pd, ibv_dealloc_pd> domain(ibv_alloc_pd(context));
  return domain != nullptr && ibv_reg_dmabuf_mr(domain.get(), 0, 0, 0, -1, 0) == nullptr && errno != EOPNOTSUPP &&
         errno != EPROTONOSUPPORT;
}

}  // namespace

std::vector<PortInfo> find_rdma_ports() {
  std::vector<PortInfo> ports;
  for (ibv_device* device : Devices()) {
    const Context context(ibv_open_device(device));
    ibv_device_attr limits{};
    if (context == nullptr || ibv_query_device(context.get(), &limits) != 0) {
      // The library tries other paths after the first, and reports only the last one's error.
      const int error = errno;
      const std::string path = fmt::format("/dev/infiniband/{}", device->dev_name);
      const std::string cause = errno_text(::access(path.c_str(), R_OK | W_OK) < 0 ? errno : error);
      ports.push_back(
          {.device = ibv_get_device_name(device), .unopened = fmt::format("cannot open {}: {}", path, cause)});
      continue;
    }
    for (int number = 1; number <= limits.phys_port_cnt; ++number) {
      ibv_port_attr attributes{};
      ports.emplace_back(describe(context.get(), number, attributes)).dma_buf = takes_dma_bufs(context.get());
    }
  }
  // The library's order depends on the run, and two nodes' rails are paired in order. mlx5_2 comes before mlx5_10.
  std::ranges::sort(ports, {},
                    [](const PortInfo& port) { return std::tuple(port.device.size(), port.device, port.number); });
  return ports;
}

Port::Port(const PortInfo& found, std::string interface, std::optional<int> gid_index)
    : name_(found.name()), number_(found.number), interface_(std::move(interface)), gid_index_(gid_index) {
  for (ibv_device* device : Devices()) {
    if (found.device == ibv_get_device_name(device)) context_.reset(ibv_open_device(device));
  }
  if (context_ == nullptr) throw Unavailable("cannot open {}: {}", found.device, errno_text());
  checked(::fcntl(context_->async_fd, F_SETFL, O_NONBLOCK), "make a device's events non-blocking");
  protection_domain_.reset(created(ibv_alloc_pd(context()), "a protection domain"));
  refresh();
}

void Port::refresh() {
  info_ = describe(context(), number_, attributes_);
  info_.gids = usable_gids(info_, interface_, gid_index_);
}

std::vector<std::string> Port::take_events() {
  std::vector<std::string> names;
  for (ibv_async_event event{}; ibv_get_async_event(context(), &event) == 0;) {
    ibv_ack_async_event(&event);  // Or destroying its object would block.
    // These two are part of any queue pair's life.
    if (event.event_type == IBV_EVENT_COMM_EST || event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED) continue;
    names.emplace_back(ibv_event_type_str(event.event_type));
  }
  return names;
}

}  // namespace afdlink
