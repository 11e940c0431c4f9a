#pragma once

#include <chrono>

namespace afdlink {

using Nanos = std::chrono::nanoseconds;
using Seconds = std::chrono::duration<double>;
using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// About 146 years: never reached, and safe to add to a time.
inline constexpr Nanos kForever = Nanos::max() / 2;

// Monotonic, and comparable between the processes of a node.
inline Nanos now() { return std::chrono::steady_clock::now().time_since_epoch(); }

}  // namespace afdlink
