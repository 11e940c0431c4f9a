#pragma once

#include <string>

#include "afdlink/client/options.h"

namespace afdlink::gpu {

// A cudaStream_t or hipStream_t. Null is the default stream.
using Stream = void*;

struct DeviceOptions {
  std::string device = "cuda:0";  // Or hip:N.
  // Where the rank's blocks lie. "auto" is "device" if a test transfer shows that the NIC reaches it, and else "host".
  std::string memory = "auto";
};

// Where the tensors of a dense exchange with one rank go.
struct RankOutputs {
  int rank = 0;
  std::span<const MutableTensor> tensors;
};

}  // namespace afdlink::gpu
