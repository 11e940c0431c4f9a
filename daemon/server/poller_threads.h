// Runs each of a Poller's shares on a thread of its own, by the waiting policy.
#pragma once

#include <list>
#include <optional>
#include <thread>

#include "afdlink/daemon/server/poller.h"

namespace afdlink {

class PollerThreads final : public Poller {
 public:
  // A thread for each list of CPUs. An empty list leaves it unpinned.
  explicit PollerThreads(const std::vector<std::vector<int>>& cpus);

  void install(PollTable table) override;
  Fd add_doorbell() override;
  void remove_doorbell(const Fd& doorbell) override;

  // A poller that has not begun a round since the last call. One that sleeps by choice begins one within kMaxSleep.
  std::optional<int> find_stalled();

 private:
  class Thread {
   public:
    Thread(PollerThreads& owner, int index, const std::vector<int>& cpus);
    ~Thread();

    Sleeper& sleeper() { return sleeper_; }
    // Between installs the thread only reads it.
    const PollTable& table() const { return share_.table; }
    void install(PollTable table);
    bool take_pulse() { return pulse_.exchange(false, std::memory_order_relaxed); }

   private:
    void run();

    PollerThreads& owner_;
    Share& share_;
    Sleeper sleeper_;
    const Fd doorbell_ = create_eventfd();
    std::atomic<PollTable*> next_table_ = nullptr;
    Bell adopted_{};
    std::atomic<bool> stopping_ = false;
    std::atomic<bool> pulse_ = true;  // The thread sets it in every round.
    std::thread thread_;
  };

  std::list<Thread> threads_;
};

}  // namespace afdlink
