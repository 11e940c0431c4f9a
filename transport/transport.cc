#include "afdlink/transport/transport.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include "afdlink/base/error.h"
#include "afdlink/transport/tcp/transport.h"
#include "afdlink/transport/ucx/transport.h"
#include "afdlink/transport/verbs/transport.h"

namespace afdlink {

#ifndef AFDLINK_WITH_VERBS
std::vector<PortInfo> find_rdma_ports() {
  throw Unavailable("this build has no verbs transport; install libibverbs-dev and build again");
}
std::unique_ptr<Transport> open_verbs(const TransportOptions& /*options*/) {
  find_rdma_ports();
  return nullptr;
}
#endif

#ifndef AFDLINK_WITH_UCX
std::unique_ptr<Transport> open_ucx(const TransportOptions& /*options*/) {
  throw Unavailable("this build has no UCX transport; install libucx-dev and build again");
}
#endif

std::unique_ptr<Region> Transport::add_region(int fd, uint64_t bytes, Region::Use use, RailMask near) {
  struct statfs system {};
  const bool on_device = ::fstatfs(fd, &system) == 0 && system.f_type == DMA_BUF_MAGIC;
  return on_device ? add_device_region(fd, bytes, use, near) : add_host_region(fd, bytes, use, near);
}

std::unique_ptr<Region> Transport::add_device_region(int /*dma_buf*/, uint64_t /*bytes*/, Region::Use /*use*/,
                                                     RailMask /*near*/) {
  throw Unavailable("the {} transport cannot reach device memory", name());
}

Transports open_transports(const TransportOptions& options) {
  Transports transports;
  if (options.name == "verbs") {
    transports.push_back(open_verbs(options));
  } else if (options.name == "ucx") {
    transports.push_back(open_ucx(options));
  } else if (options.name == "tcp") {
    if (!options.interfaces.empty()) throw InvalidArgument("--interface chooses RDMA ports; for tcp, give --host");
    transports.push_back(open_tcp(options));
  } else if (options.name == "auto") {
    try {
      transports.push_back(open_verbs(options));
    } catch (const Unavailable& error) {
      if (!options.interfaces.empty()) throw;
      options.warn(fmt::format("using TCP instead of RDMA: {}", error.what()));
    }
    transports.push_back(open_tcp(options));
  } else {
    throw InvalidArgument("the transport is '{}'; choose from auto, verbs, ucx, tcp", options.name);
  }
  return transports;
}

}  // namespace afdlink
