// Reliable queue pairs on every rail that reaches the peer. Each is a lane.
//
// A write is cut into shares, one for each lane that it takes, and a share is one chain of work requests behind one
// doorbell. Lanes keep no order among themselves, so each share ends in an immediate that names its write: on its last
// RDMA write, or in one share on a send that holds the header. Only that request is signalled. The receiver counts
// shares, and delivers headers in the order of their writes.
//
// handshake.cc has the set-up, and connection.cc the data path.
#pragma once

#include <array>
#include <future>

#include "afdlink/transport/verbs/queues.h"

namespace afdlink {

class VerbsConnection final : public Connection {
 public:
  // It may use `rails`. `troubles` says, by rail, what is wrong with others.
  VerbsConnection(const Ports& ports, const VerbsOptions& options, RailMask rails, std::vector<std::string> troubles);
  ~VerbsConnection() override { abandoned_.store(true); }

  void offer();
  void answer(const std::string& offer);
  std::string address() const override;
  void confirm(const std::string& answer) override;
  bool ready() override;
  RailMask rails() const override { return connected_; }

  bool write(const Write& write) override;
  bool poll(Receiver& receiver) override;
  bool idle() const override { return unfinished() == 0 && proven_ != 0; }
  int wake_fd() const override { return epoll_.get(); }
  void arm() override;

 private:
  using LaneMask = uint64_t;  // Lane i is queue pair i % kMaxQueuePairs of rail i / kMaxQueuePairs.
  static_assert(kMaxRails * kMaxQueuePairs <= 64);

  // A header keeps its receive until it is delivered. Those behind a write that is held up are fewer than this, so they
  // always leave that write a receive.
  static constexpr uint32_t kMaxWrites = RailQueues::kBuffers;  // Unfinished ones.
  static constexpr uint32_t kMaxChain = 256;  // Ranges are split at the ports' largest message, usually 1 GiB.
  static constexpr uint64_t kSmallestShare = 64 << 10;  // Less is on the wire before another doorbell has rung.

  struct Lane {
    uint32_t free_requests = RailQueues::kSendQueueDepth;
    uint64_t bytes = 0;  // Ever given to it.
  };
  struct Immediate {
    uint16_t write;  // Its number, wrapped.
    uint16_t shares;
  };
  // The wr_id of a share's last request.
  struct Receipt {
    uint16_t lane;
    uint16_t requests;
    uint32_t slot;  // In `unfinished_shares_`.
  };
  // What is left of a write's ranges.
  struct Cursor {
    const Range* range;
    uint64_t done = 0;
  };
  struct Arrival {
    uint16_t shares = 0;  // Zero until the header has come.
    uint16_t arrived = 0;
    uint16_t rails = 0;  // That carried a share, and are not known to be flushed.
    uint16_t header_bytes = 0;
    uint8_t header_rail = 0;
    uint8_t header_buffer = 0;
  };
  struct Plan {
    int rail;
    Route route;
    Route loopback;
    std::vector<uint32_t> peers;
  };

  void open_rail(int rail);
  void close_rail(int rail, std::string trouble);
  std::vector<Plan> plan(const std::string& peer_address, int side);
  Route route_to(int rail, const Gid& from, const RailAddress& peer, const Gid& to) const;
  void start(std::vector<Plan> plans, bool show_token);
  LaneMask connect(const Plan& plan, bool show_token);
  LaneMask show_token_on(int rail, int lanes);

  LaneMask choose_lanes(const Write& write, RailMask near_target, uint64_t bytes) const;
  bool post_share(const Write& write, const VerbsRegion::Key& key, int lane, Cursor& cursor, uint64_t bytes,
                  Immediate immediate, bool with_header);
  void on_sent(Receipt receipt);
  void on_received(int rail, const ibv_wc& completion);
  void deliver(Receiver& receiver);
  void flush(const VerbsRegion& region, RailMask rails);
  void check(int error, int rail, const char* action);

  const Ports& ports_;
  const VerbsOptions options_;
  const RailMask allowed_;
  std::vector<std::string> troubles_;
  std::vector<RailAddress> addresses_;
  uint64_t token_;  // The offer's.
  uint32_t first_psn_;
  Fd epoll_;  // Of the rails' completion channels.
  std::array<std::unique_ptr<RailQueues>, kMaxRails> queues_;
  std::array<int, kMaxRails> peer_rails_{};
  RailMask connected_ = 0;
  LaneMask proven_ = 0;  // The token has crossed these.
  uint64_t longest_message_ = UINT32_MAX;

  std::array<Lane, 64> lanes_;
  std::array<uint8_t, kMaxWrites> unfinished_shares_{};
  std::array<ibv_send_wr, kMaxChain> chain_;
  std::array<ibv_sge, kMaxChain> sources_;

  std::vector<Arrival> arrivals_;  // By the write's number, modulo a power of two.
  uint64_t delivered_ = 0;
  int flushing_ = 0;  // Reads that the next header waits for.

  std::atomic<bool> abandoned_ = false;
  std::vector<std::pair<int, std::future<LaneMask>>> connecting_;  // By rail. Destroying one waits for it.
};

}  // namespace afdlink
