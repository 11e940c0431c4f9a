#include "afdlink/transport/verbs/region.h"

#include <sys/resource.h>

#include <fstream>

#include "afdlink/base/memory.h"

namespace afdlink {
namespace {

uint64_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  uint64_t kib = 0;
  for (std::string word; status >> word && word != "VmPin:";) {
  }
  status >> kib;
  return kib << 10;
}

}  // namespace

Registration register_memory(const Port& port, void* data, uint64_t bytes, unsigned access) {
  Registration registration(
      ibv_reg_mr_iova2(port.protection_domain(), data, bytes, reinterpret_cast<uintptr_t>(data), access));
  if (registration != nullptr) return registration;

  const int error = errno;
  std::string cause = errno_text(error);
  rlimit limit{};
  if ((error == ENOMEM || error == EPERM) && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
      limit.rlim_cur != RLIM_INFINITY) {
    cause = fmt::format(
        "that needs {} bytes locked in all, and the memlock limit is {}; raise it with `ulimit -l unlimited` or "
        "LimitMEMLOCK=infinity",
        pinned_bytes() + bytes, limit.rlim_cur);
  }
  throw Unavailable("cannot register {} bytes with {}: {}", bytes, port.name(), cause);
}

VerbsRegion::VerbsRegion(const Ports& ports, int fd, uint64_t bytes, Use use, Kind kind, RailMask near)
    : needs_flush_(use == Use::kTarget && kind != Kind::kHost), key_{.near = near} {
  // Only a completion proves that bytes are visible, so the NIC may place them in any order.
  unsigned access = IBV_ACCESS_RELAXED_ORDERING;
  if (use == Use::kTarget) access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  if (needs_flush_) access |= IBV_ACCESS_REMOTE_READ;  // No queue pair that leads to a peer allows reads.

  // Registering needs a writable mapping even for a source. It pins the pages, and so outlives the mapping.
  const Mapping mapping = kind == Kind::kDevice ? Mapping() : Mapping(fd, 0, bytes, Access::kWrite);
  key_.address = reinterpret_cast<uintptr_t>(mapping.data());
  for (const auto& port : ports) {
    Registration registration =
        kind == Kind::kDevice
            ? Registration(ibv_reg_dmabuf_mr(port->protection_domain(), 0, bytes, 0, fd, static_cast<int>(access)))
            : register_memory(*port, mapping.data(), bytes, access);
    if (registration == nullptr) {
      throw Unavailable("cannot register {} bytes of device memory with {}: {}", bytes, port->name(), errno_text());
    }
    key_.remote[registrations_.size()] = registration->rkey;
    registrations_.push_back(std::move(registration));
  }
}

RegionKey VerbsRegion::key() const {
  const auto* first = reinterpret_cast<const uint8_t*>(&key_);
  return {first, first + sizeof key_};
}

}  // namespace afdlink
