#include "afdlink/daemon/cli/commands.h"

namespace afdlink::cli {

void run_trace(const TraceFlags& /*flags*/) { throw Unavailable("trace is not implemented"); }

}  // namespace afdlink::cli
