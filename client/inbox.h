// An FFN rank's requests: which are open, which go into the next batch, and whether a reply is still wanted.
#pragma once

#include <deque>

#include "afdlink/base/pool.h"
#include "afdlink/client/summer.h"

namespace afdlink {

// How long a request of another layer waits in lockstep for its fellows to catch up. FFN ranks may disagree on which
// request is oldest, and without a bound they would then wait on each other's senders for good.
inline constexpr Nanos kCatchUp = 100ms;

Header failure_header(std::string_view reason);
[[noreturn]] void throw_senders_lost(const View& view, const std::function<bool(int)>& wanted);
[[noreturn]] void throw_no_request(const Rank& rank, const View& view, Nanos timeout, std::optional<int> stage,
                                   const std::function<bool(int)>& missing);

class Inbox {
 public:
  Inbox(const Group& group, int rank, const FfnOptions& options, Accelerator* accelerator = nullptr);

  Rank& rank() { return rank_; }
  Summer& summer() { return summer_; }
  uint64_t max_batch_rows() const { return max_batch_rows_; }

  std::unique_ptr<BatchState> idle_state();
  void recycle(std::unique_ptr<BatchState> batch);
  // An idle state that recycles itself.
  struct Recycler {
    Inbox* inbox;
    void operator()(BatchState* batch) const { inbox->recycle(std::unique_ptr<BatchState>(batch)); }
  };
  using Lease = std::unique_ptr<BatchState, Recycler>;
  Lease lease() { return {idle_state().release(), {this}}; }

  // Waits until a batch is due, and takes its requests.
  void form(BatchState& batch, const ReceiveOptions& options);
  void put_back(BatchState& batch);
  std::vector<OpenRequest> pending();

  // Takes hold of the sender's reply block and returns it, or null if the sender has moved on.
  std::byte* hold_reply_block(BatchState& batch, int sender);
  // The same, and the block is then ready to be written.
  std::byte* begin_reply(BatchState& batch, int sender);
  // Publishes the reply that the block now holds, and lets go of it. `header.ranks` are its other contributors.
  void finish_reply(BatchState& batch, int sender, Header& header);
  void release_all(BatchState& batch);
  void fail(BatchState& batch, int sender, std::string_view reason);

 private:
  // What this rank remembers of one (sender, stage).
  struct alignas(64) Slot {
    explicit Slot(HeaderSlot& reply) : taken(reply.taken()), answered(reply.answered()) {}

    std::atomic<uint64_t>& taken;  // Tickets. They are in the control area, since a GPU writes them too.
    std::atomic<uint64_t>& answered;
    // A request from a GPU bears no time, so it counts from when it was first seen.
    std::atomic<uint64_t> seen = 0;
    std::atomic<Nanos> seen_at{};
    // A lockstep batch has left this request behind; from `due` on it no longer waits for the other senders.
    std::atomic<uint64_t> passed_over = 0;
    std::atomic<Nanos> due{};
    // Held while a request is taken or a reply written. Receivers pass a held slot by, and never wait for it.
    std::atomic<bool> held = false;
    uint64_t view_version = 0;  // Under `held`: a thread with an older view must not go back to an older sender.
    uint64_t replied_to = 0;    // Under `held`: the incarnation that the reply block names.
  };

  uint64_t block_of(int sender, int stage) const { return first_block(rank_.group(), Role::kFfn, sender) + stage; }
  Slot& slot_of(int sender, int stage) { return slots_[block_of(sender, stage)]; }

  bool read_open(const PeerView& sender, int stage, uint64_t last_taken, Header& header) const;
  void scan(BatchState& batch, const ReceiveOptions& options);
  bool scan_stages(BatchState& batch, int sender, std::optional<int> only);
  Nanos due_time(BatchState& batch, const ReceiveOptions& options) const;
  [[noreturn]] void time_out(const BatchState& batch, const ReceiveOptions& options, Nanos timeout) const;
  bool take_batch(BatchState& batch);
  bool take(BatchState& batch, const Candidate& candidate, uint64_t& rows);
  bool parse(BatchState& batch, int sender, Taken& taken) const;
  void pass_over(const Candidate& candidate, Nanos delay);
  void release(Slot& slot, Taken& taken);

  const uint64_t max_batch_rows_;
  const Nanos linger_;
  Rank rank_;
  Summer summer_;
  std::deque<Slot> slots_;
  std::atomic<uint64_t> put_backs_ = 0;
  Pool<BatchState> idle_states_;
};

}  // namespace afdlink
