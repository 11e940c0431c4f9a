#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace afdlink {

// Reorders the values. Of two neighbours it takes the lower, so that the median of a fast and a slow peer is fast.
// Zero if there are none.
template <typename Number>
Number quantile(std::vector<Number>& values, int percent) {
  if (values.empty()) return 0;
  const auto nth = values.begin() + (std::ssize(values) * percent + 99) / 100 - 1;
  std::ranges::nth_element(values, nth);
  return *nth;
}

}  // namespace afdlink
