// One stage of an attention rank: the life of its request, from `post` until it is finished or given up.
#pragma once

#include <vector>

#include "afdlink/client/attention.h"
#include "afdlink/client/rank.h"
#include "afdlink/proto/dense.h"

namespace afdlink {

// What can become of a request, in the same words on the CPU and the GPU.
struct RequestName {
  int stage = 0;
  int layer = 0;

  std::string text() const { return fmt::format("the request for layer {} on stage {}", layer, stage); }
  [[noreturn]] void still_open() const;
  [[noreturn]] void over() const;
  [[noreturn]] void of_other_kind(Kind actual) const;
  [[noreturn]] void cancelled() const;
  [[noreturn]] void timed_out(const Rank& rank, const View& view, Nanos timeout, uint64_t awaited) const;
  [[noreturn]] void lost(const Rank& rank, const View& view, int ffn) const;
  // For a reply that is a failure, or else malformed.
  [[noreturn]] void refused(const Rank& rank, const View& view, int ffn, const Header& reply) const;
};
[[noreturn]] void throw_replaced(const Rank& rank);

class alignas(128) Request {
 public:
  // Marks the stage as in use by this thread. Every method but `cancel` and `end_wait` needs one.
  class Turn {
   public:
    explicit Turn(Request& request);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { request_.busy_.store(false, std::memory_order_release); }

   private:
    Request& request_;
  };

  // Lives from before a dispatch looks at the view until it has posted, so that a drain cannot slip in between.
  class Choosing {
   public:
    explicit Choosing(Request& request);
    Choosing(const Choosing&) = delete;
    Choosing& operator=(const Choosing&) = delete;
    ~Choosing() { choosing_.store(0, std::memory_order_release); }

   private:
    std::atomic<uint64_t>& choosing_;
  };

  Request(Rank& rank, int stage);

  const View& current_view();
  const ViewCache& last_view() const { return view_; }
  std::byte* payload() const { return rank_.payload(stage_); }

  DensePlan plan(std::span<const Tensor> tensors) const {
    return {tensors, payload(), rank_.group().request_bytes.value_or(0), "request_bytes"};
  }

  // Throws unless the block may be rewritten: the last request is over, or a wait for it has failed.
  void check_free() const;
  // Call before rewriting the payload. Gives up a request that is still open.
  void give_up();
  // Publishes the request that the payload now holds. Every rank in `header.ranks` answers, but only the loss of one in
  // `needed` is an error.
  Handle post(Header& header, uint64_t needed, Nanos started);

  // On a GPU rank, whose device posts and finishes its requests: catches up with what that has published.
  void follow_device();

  Handle open_handle() const;
  // Throws unless the handle names the open request, of this kind.
  void check_open(const Handle& handle, Kind kind) const;
  // Returns the ranks whose replies are to be read, once all that must have come. If it throws, the request stays open
  // and may be replaced.
  uint64_t await_replies(Nanos timeout);
  // The same, for a dense request. The result is valid until the next call.
  Attention::Replies await_dense(TimeLimit timeout);
  uint64_t summers() const { return summers_; }  // Those of them that answer for their reduce groups.
  const Header& reply(int ffn) const { return replies_[ffn].header; }
  const PeerBlocks& reply_blocks(int ffn) const { return *view_->peers[ffn].blocks; }
  [[noreturn]] void reject_reply(int ffn) const;
  // Call after the last read of the replies.
  void finish();

  void cancel(const Handle& handle);
  // The half of that which ends another thread's wait.
  void end_wait(uint64_t sequence);

 private:
  enum class State : uint8_t { kIdle, kWaiting, kWaitFailed };

  struct Reply {
    Header header;
    uint64_t version = 0;
    uint64_t reported_loss = 0;  // The incarnation whose loss this request has raised already.
    std::array<Tensor, kMaxTensors> tensors;
  };

  bool poll_replies();
  bool read_reply(int ffn, const PeerView& peer);
  void publish(Header& header);
  void log();
  RequestName name() const { return {stage_, handle_.layer}; }

  Rank& rank_;
  const int stage_;
  std::atomic<bool> busy_ = false;
  std::atomic<uint64_t> cancelled_ = 0;  // A sequence number.
  ViewCache view_;

  State state_ = State::kIdle;
  Handle handle_;
  Kind kind_ = Kind::kNone;
  uint64_t readers_ = 0;
  uint64_t needed_ = 0;
  uint64_t replied_ = 0;
  uint64_t summers_ = 0;
  uint64_t summed_ = 0;  // Their other contributors.
  uint64_t outstanding_ = 0;
  uint64_t reported_ = 0;  // Ranks whose `reported_loss` is set.
  ExchangeTimes times_;
  uint64_t request_bytes_ = 0;
  std::vector<Reply> replies_;
  std::vector<RankTensors> dense_replies_;
};

}  // namespace afdlink
