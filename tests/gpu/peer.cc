// An FFN rank on a GPU in a process of its own, for tests to kill: gpu_peer CLAIM SOCKET MEMORY
#include <cstdio>

#include "afdlink/daemon/cli/workbench.h"
#include "afdlink/proto/messages.h"

int main(int argc, char** argv) try {
  if (argc != 4) throw afdlink::InvalidArgument("usage: gpu_peer CLAIM SOCKET MEMORY");
  const auto claim = std::get<afdlink::Claim>(afdlink::decode(argv[1]));
  afdlink::workload::serve_on_gpu(claim.group, claim.rank, {claim.memory.device, argv[3]}, argv[2], [](auto...) {});
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "gpu_peer: %s\n", error.what());
  return 1;
}
