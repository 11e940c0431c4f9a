// Makes test transfers over a connection of its own, on a thread of its own.
#pragma once

#include <atomic>
#include <future>

#include "afdlink/daemon/server/poller.h"

namespace afdlink {

class Gauge {
 public:
  enum class Task : uint8_t {
    kAnswer,   // Serves the other end's gauge.
    kCheck,    // One write of several packets.
    kMeasure,  // The median round trip of a header, and the bandwidth of 1 MiB writes.
  };

  Gauge(Transport& transport, std::shared_ptr<DataConnection> data, Task task, Nanos time_per_figure = 100ms);
  ~Gauge() { stopping_.store(true); }

  // Empty until it has ended. Call it no more after that.
  std::optional<Measurement> take_result();

 private:
  std::unique_ptr<Region> region_;
  std::shared_ptr<DataConnection> data_;  // Destroyed ahead of the memory that it uses.
  std::atomic<bool> stopping_ = false;
  std::future<Measurement> result_;  // Destroying it waits for the thread.
};

}  // namespace afdlink
