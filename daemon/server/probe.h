#pragma once

#include "afdlink/transport/transport.h"

namespace afdlink {

// Does what a Probe asks, over a connection from this server to itself. Throws why the transport cannot.
void probe_device(Transport& transport, int dma_buf, const Locality& device);

}  // namespace afdlink
