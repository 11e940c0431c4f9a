#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "afdlink/client/options.h"
#include "afdlink/client/rows.h"

namespace afdlink {

class Inbox;
struct BatchState;

struct FfnOptions : RankOptions {
  // Caps a routed batch's rows, not counting padding. At least max_tokens * min(topk, local experts).
  std::optional<uint64_t> max_batch_rows;
  // How long after the oldest request's arrival a batch that is formed on arrival waits for the other live senders.
  Seconds linger = 20us;
  // How long `respond` waits for the other members of a reduce group. After that their replies travel one by one.
  Seconds sum_wait = 100ms;
};

struct ReceiveOptions {
  std::optional<int> stage;                     // Lockstep on this stage; otherwise on arrival.
  std::optional<std::span<const int>> senders;  // Attention ranks to serve; by default all.
  Layout layout = Layout::kContiguous;
  int align = 1;  // Each expert's rows start at a multiple of this.
  bool column_major_scales = false;
  bool gather = true;  // If false, call Batch::gather with memory of your own, or use the plan.
  TimeLimit timeout;
};

struct OpenRequest {
  int sender = 0;
  int stage = 0;
  int layer = 0;

  bool operator==(const OpenRequest&) const = default;
};

// Requests of one kind and layer, at most one per sender. What it returns is valid for as long as it lives, except that
// dense tensors are borrowed from their senders until the batch is answered.
class Batch {
 public:
  Batch(Batch&&) noexcept;
  Batch& operator=(Batch other) noexcept;
  ~Batch();

  bool routed() const;
  int layer() const;
  std::span<const OpenRequest> requests() const;  // In rank order.

  // ---- Routed: rows, expert by expert, and within an expert by sender and then token. See Layout for the others.
  int64_t rows() const;  // With padding.
  const RowShapes& shapes() const;
  const RowTensors& gathered() const;
  MutableTensor tokens() const { return gathered().tokens.value_or(MutableTensor{}); }
  std::optional<MutableTensor> scales() const { return gathered().scales; }
  // For each local expert: its id, its first row, and its number of rows.
  std::span<const int> experts() const;
  std::span<const int64_t> offsets() const;
  std::span<const int64_t> counts() const;
  // Fills the tensors that are given. Only `tokens` and `scales` need the batch to be unanswered.
  void gather(const RowTensors& targets);
  void gather(const MutableTensor& tokens, const std::optional<MutableTensor>& scales) { gather({tokens, scales}); }

  // ---- Dense
  std::span<const RankTensors> tensors() const;
  // Keeps their memory mapped, even after their senders have gone.
  std::shared_ptr<const void> pin_tensors() const;

 private:
  friend class Ffn;
  Batch(std::shared_ptr<Inbox> inbox, std::unique_ptr<BatchState> state);

  std::shared_ptr<Inbox> inbox_;
  std::unique_ptr<BatchState> state_;
};

// An FFN rank. Any thread may receive or respond; a Batch is for one thread at a time.
class Ffn {
 public:
  // Does not wait for peers.
  Ffn(const Group& group, int rank, const FfnOptions& options = {});
  Ffn(Ffn&&) noexcept = default;
  Ffn& operator=(Ffn other) noexcept;
  ~Ffn();

  const Group& group() const;
  void wait_ready(TimeLimit timeout = {});

  Batch receive(const ReceiveOptions& options = {});

  // A batch is answered once. Senders that have moved on are skipped. After InvalidArgument it is still unanswered.
  void respond(Batch& batch, const Tensor& y);                       // Routed: a row per row of the batch.
  void respond(Batch& batch, std::span<const RankTensors> replies);  // Dense: an entry per sender.
  void fail(Batch& batch, std::string_view reason);                  // The first 576 bytes arrive.
  void put_back(Batch& batch);                                       // The next `receive` finds its requests again.

  // Room in the reply block for tensors like these, whose `data` is ignored. Fill it and pass it to `respond`, which
  // then copies nothing. That sender's next request on the stage waits until this batch is answered or destroyed.
  std::span<const MutableTensor> reserve(Batch& batch, int sender, std::span<const Tensor> like);

  // For a kernel that reads the senders' blocks and writes their replies itself. It is valid until the batch is
  // answered, which `commit` does once every reply is written. The senders' next requests on those stages wait until
  // then.
  const afdlink_plan& plan(Batch& batch);
  void commit(Batch& batch);

  // The open requests that this rank has not answered, received or not.
  std::vector<OpenRequest> pending() const;

  // Throws if the rank is closed or has been replaced.
  void check() const;
  // Detaches and wakes waiters. What it has answered is still delivered.
  void close();

 private:
  BatchState& unanswered(Batch& batch) const;
  BatchState& unanswered_rows(Batch& batch) const;
  void answer_rows(BatchState& state, const std::byte* y);

  std::shared_ptr<Inbox> inbox_;
};

}  // namespace afdlink
