#pragma once

#include "afdlink/transport/transport.h"
#include "afdlink/transport/verbs/choice.h"

namespace afdlink {

// Every port of every RDMA device. Both throw Unavailable if there is none.
std::vector<PortInfo> find_rdma_ports();
std::unique_ptr<Transport> open_verbs(const TransportOptions& options);

}  // namespace afdlink
