#pragma once

#include "afdlink/transport/transport.h"

namespace afdlink {

std::unique_ptr<Transport> open_tcp(const TransportOptions& options);

}  // namespace afdlink
