#pragma once

#include <cstdint>
#include <memory>

#include "afdlink/client/options.h"
#include "afdlink/client/timings.h"

namespace afdlink {

// Names one request.
struct Handle {
  int stage = 0;
  int layer = 0;
  uint64_t sequence = 0;
  uint64_t incarnation = 0;
  int64_t tokens = 0;  // Of a dispatch.
};

struct DispatchOptions {
  int stage = 0;
  int layer = 0;
  std::optional<Tensor> scales;  // If `x` is in the group's wire format already, as a batch would have it.
};

struct SendOptions {
  int stage = 0;
  int layer = 0;
  std::optional<std::span<const int>> to;  // FFN ranks; by default all.
};

// An attention rank. Each stage has one request at a time, and different stages may be driven from different threads.
// Inputs may be reused as soon as a call returns.
class Attention {
 public:
  using Replies = std::span<const RankTensors>;  // In rank order.

  // Does not wait for peers.
  Attention(const Group& group, int rank, const RankOptions& options = {});
  Attention(Attention&&) noexcept;
  Attention& operator=(Attention&&) noexcept;
  ~Attention();

  const Group& group() const;
  void wait_ready(TimeLimit timeout = {});

  // x: [tokens, hidden]. ids: int32 or int64 [tokens, topk]. weights: float32 or the group's dtype, like ids.
  Handle dispatch(const Tensor& x, const Tensor& ids, const Tensor& weights, const DispatchOptions& options = {});
  void combine(const Handle& handle, const MutableTensor& out, TimeLimit timeout = {});

  Handle send(std::span<const Tensor> tensors, const SendOptions& options = {});
  // The replies are borrowed until the next request on that stage.
  Replies wait(const Handle& handle, TimeLimit timeout = {});
  // Lends the replies to `consume`. If that throws, the request stays open and may be waited for again.
  void wait(const Handle& handle, const std::function<void(Replies)>& consume, TimeLimit timeout = {});

  // Room in the stage's block for tensors like these, whose `data` is ignored. Fill it and pass it to `send`, which
  // then copies nothing. It must not be written while that request is open.
  std::span<const MutableTensor> reserve(std::span<const Tensor> like, int stage = 0);

  // The stage's open request.
  Handle open_request(int stage) const;
  // Gives the request up, and ends another thread's wait for it. Does nothing if it is over already.
  void cancel(const Handle& handle);

  // Of one of the last 127 requests that its stage has finished.
  Timings timings(const Handle& handle) const;

  // Throws if the rank is closed or has been replaced.
  void check() const;
  // Detaches and wakes waiters. Replies that have arrived can still be taken.
  void close();

  // Keeps the memory of the stage's borrowed replies mapped, even after their writers have gone.
  std::shared_ptr<const void> pin_replies(int stage) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace afdlink
