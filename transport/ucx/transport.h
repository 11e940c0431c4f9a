#pragma once

#include "afdlink/transport/transport.h"

namespace afdlink {

std::unique_ptr<Transport> open_ucx(const TransportOptions& options);

}  // namespace afdlink
