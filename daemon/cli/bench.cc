#include "afdlink/daemon/cli/commands.h"

namespace afdlink::cli {

void run_bench(const BenchFlags& /*flags*/) { throw Unavailable("bench is not implemented"); }

}  // namespace afdlink::cli
