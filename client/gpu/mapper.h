// Keeps a GPU rank's board up to date, and peers' memory mapped for as long as a kernel may read it.
//
// A driver may hold a call that maps or releases memory until every running kernel has exited, and a waiting kernel may
// be waiting for just that peer. So those calls have a thread of their own, and if one stays blocked while a peer waits
// to be mapped, the waiting kernels are told to exit.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "afdlink/client/gpu/outbox.h"

namespace afdlink::gpu {

class Mapper final : public Accelerator {
 public:
  Mapper(Device& device, Board& board, const OwnMemory& memory, uint64_t mirror_bytes);
  // Waits for the rank's kernels, since they use all of this.
  ~Mapper();

  const OwnMemory& memory() const override { return memory_; }
  void map(std::shared_ptr<PeerBlocks> blocks) override;
  void stock_mirrors(int count) override;
  int news_fd() const override { return news_.get(); }
  std::optional<DeviceDescriptors> take_mirror() override;
  std::string failure() const override;
  void show(const View& view) override;
  void tick() override;
  void end() override;

 private:
  struct Mapped {
    std::shared_ptr<PeerBlocks> blocks;  // Null for the memory of a mirror that has been handed over.
    Device::Buffer control;
    Device::Buffer payloads;
    uint64_t absent_from = 0;  // A view's version, once no view has the blocks.
  };

  void run();
  bool has_work() const { return !to_map_.empty() || std::ssize(mirrors_) < mirrors_wanted_; }
  void work(std::unique_lock<std::mutex>& lock);
  Mapped map_now(const std::shared_ptr<PeerBlocks>& blocks);
  bool release_one();
  void update_halt();

  Device& device_;
  Board& board_;
  const OwnMemory& memory_;
  const uint64_t mirror_bytes_;
  const Fd news_ = create_eventfd();
  std::list<Mapped> mapped_;  // The thread's own.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<PeerBlocks>> to_map_;
  std::vector<DeviceDescriptors> mirrors_;
  int mirrors_wanted_ = 0;
  Nanos blocked_for_{};
  std::string failure_;
  bool ended_ = false;
  std::thread thread_;
};

}  // namespace afdlink::gpu
