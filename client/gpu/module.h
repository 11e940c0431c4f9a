#pragma once

#include <memory>
#include <string>

#include "afdlink/kernels/gpu/device.h"

namespace afdlink::gpu {

// Loads the back end of a device such as "cuda:0", which is libafdlink_cuda.so on the library search path. Throws
// Unavailable if the module, its driver or the device is missing, as does every call of the result that fails.
std::unique_ptr<Device> open_device(const std::string& name);

}  // namespace afdlink::gpu
