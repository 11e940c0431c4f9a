#pragma once

#include "afdlink/client/ffn.h"
#include "afdlink/client/gpu/options.h"

namespace afdlink::gpu {

// A lockstep batch that the GPU forms.
struct Lockstep {
  int stage = 0;
  std::optional<std::span<const int>> senders;
  // Serves only requests of this layer, and gives an empty batch if every sender is at another. A graph that steps
  // through the layers so falls in with a sender that has restarted. By default it serves the oldest request's layer.
  std::optional<int> layer;
  std::optional<int> max_tokens;  // Of one sender. By default the group's.
  Layout layout = Layout::kContiguous;
  int align = 1;
  bool column_major_scales = false;
  TimeLimit timeout;
};

// Where a batch goes.
struct Destination {
  // Of a routed one, with room for the most rows that it can have. Rows that are not in use are left as they were,
  // except that their m_indices and topk_ids are -1.
  std::optional<RowTensors> rows;
  // To use the batch's plan: int32 [rows, 2], for its sources.
  std::optional<MutableTensor> sources;
  // Of a dense one: an entry for each sender that may be in it. Those of a sender that is not are zeroed.
  std::span<const RankOutputs> tensors;
  // int64: offsets[local experts], counts[local experts], live[attention ranks], and the layer. `live` is one for the
  // senders in the batch. A dense batch sets only the last two.
  MutableTensor index;
};

class Ffn;

class Batch {
 public:
  Batch(Batch&&) noexcept;
  Batch& operator=(Batch&&) noexcept;
  ~Batch();

  bool routed() const;
  const RowShapes& shapes() const;  // With the most rows that it can have, which `y` must have too.
  int64_t rows() const { return shapes().rows(); }

  // ---- Only of a batch from `accept`; the index tells the same of any batch.
  int layer() const;
  std::span<const OpenRequest> requests() const;
  std::span<const RankTensors> tensors() const;  // Of a dense one. Their `data` is not for use.

 private:
  friend class Ffn;
  struct State;
  explicit Batch(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// An FFN rank whose tensors are on a GPU. See afdlink::Ffn for what the calls mean, and gpu::Attention for how they run
// and fail. A `receive` that fails gives an empty batch.
//
// The calls of one stage must be in order on the GPU, and so must all calls on batches from `accept`.
class Ffn {
 public:
  Ffn(const Group& group, int rank, const DeviceOptions& device, const FfnOptions& options = {});
  Ffn(Ffn&&) noexcept = default;
  Ffn& operator=(Ffn other) noexcept;
  ~Ffn();

  const Group& group() const;
  void wait_ready(TimeLimit timeout = {});

  RowShapes shapes(const Lockstep& options) const;  // That a routed destination needs.
  int64_t index_size() const;
  // The stage's previous batch can no longer be answered.
  Batch receive(Stream stream, const Lockstep& options, const Destination& destination);

  // Blocks until the host has formed a batch as a CPU rank would, so its kind, layer and shapes are known. Then `read`
  // it, or put it back. At most max(stages, 4) of these can be unanswered.
  Batch accept(Stream stream, const ReceiveOptions& options = {});
  void read(Stream stream, Batch& batch, const Destination& destination);
  void put_back(Batch& batch);

  void respond(Stream stream, Batch& batch, const Tensor& y);
  // An entry for each sender that may be in the batch.
  void respond(Stream stream, Batch& batch, std::span<const RankTensors> replies);
  void fail(Stream stream, Batch& batch, std::string_view reason);
  std::span<const MutableTensor> reserve(Batch& batch, int sender, std::span<const Tensor> like);

  // For a batch whose destination had `sources`.
  const afdlink_plan& plan(Batch& batch);
  void commit(Stream stream, Batch& batch);

  std::vector<OpenRequest> pending() const;
  void check();
  void close();

 private:
  friend class Batch;
  class Impl;
  Batch::State& unanswered(Batch& batch, bool read);

  std::shared_ptr<Impl> impl_;
};

}  // namespace afdlink::gpu
