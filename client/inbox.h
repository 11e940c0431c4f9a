// An FFN rank's requests: which are open, which go into the next batch, and whether a reply is still wanted.
#pragma once

#include "afdlink/base/pool.h"
#include "afdlink/client/batch_state.h"

namespace afdlink {

class Inbox {
 public:
  Inbox(const Group& group, int rank, const FfnOptions& options);

  Rank& rank() { return rank_; }

  std::unique_ptr<BatchState> idle_state();
  void recycle(std::unique_ptr<BatchState> batch);

  // Waits until a batch is due, and takes its requests.
  void form(BatchState& batch, const ReceiveOptions& options);
  void put_back(BatchState& batch);
  std::vector<OpenRequest> pending();

  std::byte* reply_block(int sender, int stage) const { return rank_.payload(block_of(sender, stage)); }
  // Takes hold of the sender's reply block and returns it, or null if the sender has moved on.
  std::byte* begin_reply(BatchState& batch, int sender);
  // Publishes the reply that the block now holds, and lets go of it.
  void finish_reply(BatchState& batch, int sender, Header& header);
  void fail(BatchState& batch, int sender, std::string_view reason);

 private:
  // What this rank remembers of one (sender, stage). A ticket names a request: its incarnation plus its sequence
  // number.
  struct alignas(64) Slot {
    std::atomic<uint64_t> taken = 0;  // Tickets.
    std::atomic<uint64_t> answered = 0;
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
  Nanos due_time(BatchState& batch, const ReceiveOptions& options) const;
  [[noreturn]] void time_out(const BatchState& batch, const ReceiveOptions& options, Nanos timeout) const;
  bool take_batch(BatchState& batch);
  bool take(BatchState& batch, const Candidate& candidate, uint64_t& rows);
  bool parse(const BatchState& batch, int sender, Taken& taken) const;
  void pass_over(const Candidate& candidate, Nanos delay);
  void release(Slot& slot, Taken& taken);

  const uint64_t max_batch_rows_;
  const Nanos linger_;
  Rank rank_;
  std::vector<Slot> slots_;
  Pool<BatchState> idle_states_;
};

}  // namespace afdlink
