#pragma once

#include "afdlink/client/attention.h"
#include "afdlink/client/gpu/options.h"

namespace afdlink::gpu {

// An attention rank whose tensors are on a GPU. See afdlink::Attention for what the calls mean.
//
// A call puts kernels on the stream and returns, and may be captured in a graph. The calls of one stage must be in
// order on the GPU. What fails there fills its output with NaN, makes later waits do the same at once, and is thrown by
// the next call, or by `check` once the stream has got that far. The rank must outlive the graphs that hold its calls.
class Attention {
 public:
  Attention(const Group& group, int rank, const DeviceOptions& device, const RankOptions& options = {});
  Attention(Attention&&) noexcept;
  Attention& operator=(Attention&&) noexcept;
  ~Attention();

  const Group& group() const;
  void wait_ready(TimeLimit timeout = {});

  Handle dispatch(Stream stream, const Tensor& x, const Tensor& ids, const Tensor& weights,
                  const DispatchOptions& options = {});
  void combine(Stream stream, const Handle& handle, const MutableTensor& out, TimeLimit timeout = {});

  Handle send(Stream stream, std::span<const Tensor> tensors, const SendOptions& options = {});
  // `out` has an entry for each rank that was sent to. The GPU checks it against their replies.
  void wait(Stream stream, const Handle& handle, std::span<const RankOutputs> out, TimeLimit timeout = {});
  // For a caller that does not know the replies' shapes: blocks until they have come, and leaves the request open. The
  // result is valid until the stage's next call.
  std::span<const RankTensors> peek(Stream stream, const Handle& handle, TimeLimit timeout = {});
  std::span<const MutableTensor> reserve(std::span<const Tensor> like, int stage = 0);

  // The last request that a call has put on the stage.
  Handle last_request(int stage) const;
  // Also ends a wait for it that is running on the GPU, which then fails.
  void cancel(Stream stream, const Handle& handle);

  // Once the stream has finished that request. For one in a graph, of its latest replay.
  Timings timings(const Handle& handle) const;

  void check();
  void close();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace afdlink::gpu
