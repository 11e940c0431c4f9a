#include "afdlink/transport/verbs/port.h"

#include <net/if.h>
#include <netinet/in.h>
#include <sys/resource.h>

#include <array>
#include <bit>

namespace afdlink {
namespace {

// Higher is better, and zero is unusable. Ethernet needs RoCE v2, and a link-local address only as a last resort.
int merit(const ibv_gid_entry& entry) {
  if (entry.gid_type == IBV_GID_TYPE_IB) return 1;
  if (entry.gid_type != IBV_GID_TYPE_ROCE_V2) return 0;
  const auto address = std::bit_cast<in6_addr>(entry.gid);
  if (IN6_IS_ADDR_LINKLOCAL(&address)) return 1;
  return IN6_IS_ADDR_V4MAPPED(&address) ? 3 : 2;
}

std::string network_interface(const ibv_gid_entry& entry) {
  std::array<char, IF_NAMESIZE> name{};
  ::if_indextoname(entry.ndev_ifindex, name.data());
  return name.data();
}

}  // namespace

Port::Port(const std::string& interface) {
  int count = 0;
  const VerbsHandle<ibv_device*, ibv_free_device_list> devices(ibv_get_device_list(&count));
  if (devices == nullptr || count == 0) throw Unavailable("this machine has no RDMA device");

  std::string seen;
  for (ibv_device* device : std::span(devices.get(), count)) {
    seen += fmt::format("{}{}", seen.empty() ? "" : ", ", ibv_get_device_name(device));
    context_.reset(ibv_open_device(device));
    ibv_device_attr limits{};
    if (context_ == nullptr || ibv_query_device(context(), &limits) != 0) {
      seen += fmt::format(" ({})", errno_text());
      continue;
    }
    for (int number = 1; number <= limits.phys_port_cnt; ++number) {
      if (!try_port(number, interface)) continue;
      protection_domain_.reset(created(ibv_alloc_pd(context()), "a protection domain"));
      return;
    }
  }
  throw Unavailable("no active RDMA port{} has a usable GID; the devices are {}",
                    interface.empty() ? "" : " named " + interface, seen);
}

bool Port::try_port(uint8_t number, const std::string& interface) {
  number_ = number;
  if (ibv_query_port(context(), number, &attributes_) != 0 || attributes_.state != IBV_PORT_ACTIVE) return false;
  const bool port_named =
      interface.empty() || interface == device_name() || interface == fmt::format("{}:{}", device_name(), number);
  int best = 0;
  for (int index = 0; index < attributes_.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(context(), number, index, &entry, 0) != 0) continue;  // Tables have gaps.
    if (merit(entry) > best && (port_named || interface == network_interface(entry))) {
      best = merit(entry);
      gid_ = entry;
    }
  }
  return best > 0;
}

std::string Port::description() const { return fmt::format("{}:{}, GID {}", device_name(), number_, gid_.gid_index); }

VerbsRegion::VerbsRegion(const Port& port, Mapping mapping, Use use) : mapping_(std::move(mapping)) {
  const unsigned access = use == Use::kTarget ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0;
  registration_.reset(ibv_reg_mr_iova2(port.protection_domain(), data(), mapping_.size(), address(), access));
  if (registration_ != nullptr) return;

  const int error = errno;
  std::string cause = errno_text(error);
  if (rlimit limit{}; error == ENOMEM && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    cause = fmt::format("the memlock limit is {} bytes; raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
                        limit.rlim_cur);
  }
  throw Unavailable("cannot register {} bytes with {}: {}", mapping_.size(), port.device_name(), cause);
}

}  // namespace afdlink
