#include "afdlink/transport/transport.h"

#include "afdlink/base/error.h"
#include "afdlink/transport/tcp/transport.h"
#include "afdlink/transport/verbs/transport.h"

namespace afdlink {

#ifndef AFDLINK_WITH_VERBS
std::unique_ptr<Transport> open_verbs(const std::string& /*interface*/) {
  throw Unavailable("this build has no verbs transport; install libibverbs-dev and build again");
}
#endif

OpenedTransport open_transport(const TransportOptions& options) {
  if (options.name == "tcp") {
    if (!options.interface.empty()) throw InvalidArgument("--interface chooses an RDMA port; tcp uses loopback");
    return {open_tcp(options.host)};
  }
  if (options.name != "auto" && options.name != "verbs") {
    throw InvalidArgument("the transport is '{}'; choose from auto, verbs, tcp", options.name);
  }
  try {
    return {open_verbs(options.interface)};
  } catch (const Unavailable& error) {
    if (options.name == "verbs" || !options.interface.empty()) throw;
    return {open_tcp(options.host), error.what()};
  }
}

}  // namespace afdlink
