// The demo's rank processes, and the memory in which they report to the command that forked them.
#pragma once

#include <atomic>
#include <span>
#include <string>

#include "afdlink/base/clock.h"
#include "afdlink/base/memory.h"
#include "afdlink/client/gpu/options.h"

namespace afdlink::cli {

inline constexpr Seconds kPatience{300};  // Many ranks on few cores take long over a layer.

class Scoreboard {
 public:
  // One attention rank's exchange of one layer on one stage.
  struct Exchange {
    Nanos started;
    Nanos dispatched;
    Nanos finished;
    uint64_t digest;  // Of the result.
  };
  struct Totals {
    std::atomic<int64_t> decoded;
    std::atomic<int64_t> checked;
    std::atomic<int64_t> wrong;
    std::atomic<int64_t> expert_rows;
    std::atomic<int64_t> expert_ns;
  };

  Scoreboard(const Group& group, int layers);

  int layers() const { return layers_; }
  Totals& totals() const { return *reinterpret_cast<Totals*>(memory_.data()); }
  std::span<Exchange> exchanges() const { return {reinterpret_cast<Exchange*>(&totals() + 1), exchanges_}; }
  Exchange& exchange(int rank, int layer, int stage) const {
    return exchanges()[(rank * layers_ + layer) * stages_ + stage];
  }

 private:
  int layers_;
  int stages_;
  size_t exchanges_;
  Mapping memory_;
};

struct Seat {
  int rank;
  std::string socket;
  std::optional<gpu::DeviceOptions> gpu;
};

// Decodes with every stage in flight: each layer's result is the next one's input.
void decode(const Group& group, const Seat& seat, const Scoreboard& board);
// Works the same decode out alone, and compares. It runs afterwards so as not to disturb the timing.
void check_results(const Group& group, int rank, const Scoreboard& board);
// Serves until the process is ended.
void serve_experts(const Group& group, const Seat& seat, const Scoreboard& board);

}  // namespace afdlink::cli
