// Where the time of one exchange went.
#pragma once

#include <vector>

#include "afdlink/base/clock.h"

namespace afdlink {

struct Timings {
  struct Pair {
    int ffn_rank = 0;
    Seconds wire{};   // Both ways. Zero within a domain.
    Seconds queue{};  // Until that rank took the request; if it sums its reduce group's replies, also that.
    Seconds compute{};
  };

  Seconds pack{};
  std::vector<Pair> pairs;  // For each FFN rank that replied.
  Seconds combine{};        // From when every reply had been seen.
  Seconds total{};          // With whatever the caller did between the two calls.
};

}  // namespace afdlink
