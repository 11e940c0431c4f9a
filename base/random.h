#pragma once

#include <sys/random.h>

#include <cstdint>

#include "afdlink/base/error.h"

namespace afdlink {

// An unpredictable value for an incarnation or a token. Never zero, which stands for "none".
inline uint64_t random_id() {
  uint64_t id = 0;
  while (id == 0) checked(::getrandom(&id, sizeof id, 0), "read random bytes");
  return id;
}

}  // namespace afdlink
