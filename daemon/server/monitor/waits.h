// Who waits on whom, from the headers that an attention rank itself would look at.
#pragma once

#include "afdlink/daemon/server/wiring.h"

namespace afdlink {

// Without their ages.
std::vector<AwaitedRequest> waits_of(const LocalRank& attention, const LocalRanks& attached, const Roster& roster,
                                     const Wiring& wiring);

}  // namespace afdlink
