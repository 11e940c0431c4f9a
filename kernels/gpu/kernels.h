// Every kernel, for a back end to instantiate and launch.
#pragma once

#include "afdlink/kernels/gpu/dense.h"
#include "afdlink/kernels/gpu/permute.h"
#include "afdlink/kernels/gpu/sums.h"

namespace afdlink::gpu {

template <typename Arguments>
inline constexpr bool kDoesArithmetic = std::is_same_v<Arguments, Pack> || std::is_same_v<Arguments, Reduce> ||
                                        std::is_same_v<Arguments, Sum> || std::is_same_v<Arguments, Combine>;

// The body of a kernel, for blocks_for(arguments) blocks of kThreads.
template <Float Type, typename Arguments>
AFDLINK_DEVICE void run_kernel(const Arguments& arguments) {
  if constexpr (kDoesArithmetic<Arguments>) {
    run<Type>(arguments);
  } else {
    run(arguments);
  }
}

// Calls `function.template operator()<Type>(arguments)` with what run_kernel needs for this launch.
template <typename Function>
void with_kernel(const Launch& launch, Function&& function) {
  std::visit(
      [&]<typename Arguments>(const Arguments& arguments) {
        if constexpr (kDoesArithmetic<Arguments>) {
          kernels::with_float(arguments.rank.layout.dtype,
                              [&]<Float Type>() { function.template operator()<Type>(arguments); });
        } else {
          function.template operator()<Float::kFloat32>(arguments);
        }
      },
      launch);
}

}  // namespace afdlink::gpu
