// What both roles' interfaces share.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "afdlink/base/clock.h"
#include "afdlink/base/error.h"
#include "afdlink/proto/group.h"
#include "afdlink/proto/tensor.h"

namespace afdlink {

class Network;

// Empty means the rank's own. It may be infinite.
using TimeLimit = std::optional<Seconds>;

struct RankOptions {
  std::string socket;  // Empty means $AFDLINK_SOCKET, or else the default server's.
  TimeLimit timeout;   // Empty means 30 s for an attention rank, and none for an FFN rank.
  // Called on a waiting thread at least every 100 ms. What it throws ends that wait, as a timeout would.
  std::function<void()> check_interrupt;
  // For simulations: the rank gets no thread or socket, and its constructor does not wait to be granted.
  Network* network = nullptr;
  // For the server's own user, when it stands in for another: whose rank this is.
  std::optional<uint32_t> for_user;
};

// The tensors of a dense exchange that come from, or go to, one rank.
struct RankTensors {
  int rank = 0;
  std::span<const Tensor> tensors;
};

}  // namespace afdlink
