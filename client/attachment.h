// A rank's connection to its server. It attaches again after a server restart, shows that the rank is alive, and turns
// what the server says into Views. One thread drives its Network; any thread may read its state.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "afdlink/client/accelerator.h"
#include "afdlink/proto/network.h"

namespace afdlink {

class Attachment {
 public:
  enum class State : uint8_t { kAttaching, kAttached, kClosed, kRefused };

  // Throws Unavailable if no server listens on `socket`.
  Attachment(Network& network, std::string socket, Claim claim, const OwnMemory& memory, Accelerator* accelerator);

  // The first ending is the one that `check` reports. It wakes the rank's waiting threads.
  void end(State state, ErrorCode code, const std::string& reason);
  // Only while nothing drives the network.
  void hang_up() { channel_.reset(); }

  State state() const { return state_.load(); }
  bool ended() const { return state() >= State::kClosed; }
  // Throws why the attachment ended, if it has.
  void check() const;

  uint64_t view_version() const { return view_version_.load(); }
  std::shared_ptr<const View> view() const;
  Nanos longest_sleep() const { return longest_sleep_.load(); }

 private:
  void connect();
  void tick();
  void handle(const Message& message, std::vector<Fd>& descriptors);
  void on_peer(const Peer& peer, std::vector<Fd>& descriptors);
  void apply(const Peer& peer, const std::shared_ptr<const PeerBlocks>& blocks);
  void follow_accelerator();
  void on_attached(std::vector<Fd>& descriptors);
  void on_disconnect(const std::string& reason);
  void change_view(const std::function<void(View&)>& change);
  std::vector<uint64_t> cleared_drains() const;

  Network& network_;
  const std::string socket_;
  Claim claim_;
  const OwnMemory& memory_;
  Accelerator* const accelerator_;  // Null on the CPU.

  mutable std::mutex mutex_;  // For the two members below. Callers take it only when an atomic says that they changed.
  std::shared_ptr<const View> view_;
  Refusal ending_;
  std::atomic<uint64_t> view_version_ = 0;
  std::atomic<State> state_ = State::kAttaching;
  std::atomic<Nanos> longest_sleep_ = kMaxSleep;

  // By peer, and then by fellow: what the server has said of it, held back in order behind blocks that the GPU cannot
  // reach yet.
  std::vector<std::deque<std::pair<Peer, std::shared_ptr<const PeerBlocks>>>> unmapped_;
  int mirrors_ordered_ = 0;

  int64_t ticks_ = 0;
  std::unique_ptr<Channel> channel_;
  Subscription ticker_;
  Subscription accelerator_news_;
};

}  // namespace afdlink
