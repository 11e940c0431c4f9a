// Runs a Poller on a thread of its own, by the waiting policy.
#pragma once

#include <thread>

#include "afdlink/daemon/server/poller.h"

namespace afdlink {

class PollerThread final : public Poller {
 public:
  explicit PollerThread(const std::vector<int>& cpus);
  ~PollerThread() override;

  void install(PollTable table) override;
  Fd add_doorbell() override;
  void remove_doorbell(const Fd& doorbell) override { sleeper_.unwatch(doorbell.get()); }

 private:
  void run();

  Sleeper sleeper_;
  const Fd own_doorbell_ = PollerThread::add_doorbell();
  std::atomic<PollTable*> next_table_ = nullptr;
  Bell adopted_{};
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace afdlink
