// What GPU ranks of both roles have: a device, their memory on it, and the faults that their kernels record.
#pragma once

#include "afdlink/client/gpu/mapper.h"
#include "afdlink/client/gpu/pinned.h"
#include "afdlink/client/rank.h"
#include "afdlink/proto/dense.h"

namespace afdlink::gpu {

// It outlives the Rank that is made with its `accelerator`.
class Context {
 public:
  // `group` is resolved.
  Context(const Group& group, Role role, const DeviceOptions& options, const RankOptions& rank_options);

  Device& device() const { return *device_; }
  Accelerator& accelerator() { return mapper_; }
  const Outbox& outbox() const { return outbox_; }
  Board& board() const { return *board_.host(); }
  RankMemory describe(const Rank& rank);

  // Zeroed device memory, or a copy of `values`, that lives as long as this does.
  template <typename T>
  T* allocate(uint64_t count) {
    return reinterpret_cast<T*>(
        buffers_.emplace_back(device_->allocate(std::max<uint64_t>(count, 1) * sizeof(T))).get());
  }
  template <typename T>
  const T* upload(const std::vector<T>& values) {
    T* copy = allocate<T>(values.size());
    device_->copy(device_->create_stream().get(), copy, values.data(), values.size() * sizeof(T));
    return copy;
  }

  // The fault that has yet to be raised, to one caller only. Waits that start after this run again.
  std::optional<Fault> take_fault();

  // For a call that must learn something from the GPU or from a peer. Throws if the stream is being captured.
  void check_not_capturing(Stream stream, const char* call, const char* instead) const;
  void drain(Rank& rank, Stream stream) const;

 private:
  SumShare share_of(const Rank& rank);

  const std::unique_ptr<Device> device_;
  const Outbox outbox_;
  const Pinned<Board> board_;
  std::vector<Device::Buffer> buffers_;
  Mapper mapper_;  // It goes first, and waits for the kernels.
};

// Throws for the faults that mean the same in both roles, and otherwise returns.
void raise_common(const Rank& rank, const Fault& fault);
// "[float32 (2, 3), int64 (4)]"
std::string describe_tensors(const Header& header);

// A Copy of the tensors that are not in their places in the block already.
template <typename Then>
Copy<Then> copy_into_block(const RankMemory& rank, Workspace* workspace, std::span<const Tensor> tensors,
                           const DensePlan& plan, std::byte* block) {
  Copy<Then> launch{.rank = rank, .workspace = workspace};
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].data == block + plan.offset(i)) continue;
    launch.transfers[launch.count++] = {block + plan.offset(i), reinterpret_cast<uintptr_t>(tensors[i].data),
                                        plan.bytes(i), Transfer::kOwn};
  }
  plan.describe(launch.then.header);
  return launch;
}

// Where dense messages from several peers go.
class Unpacking {
 public:
  // Throws InvalidArgument if `outputs` are not valid.
  Unpacking(const Rank& rank, std::span<const RankOutputs> outputs);

  // Sets the ShapeDigest of each peer that has outputs.
  void expect(std::span<uint64_t> shapes) const;

  template <typename Then>
  void launch(Device& device, Stream stream, Copy<Then> last) const {
    for (const RankOutputs& outputs : outputs_) {
      if (last.count + kMaxTensors > last.transfers.size()) {
        device.launch(stream, Copy<NothingMore>{last.rank, last.workspace, last.filler, last.count, last.transfers});
        last.count = 0;
      }
      last.count += list(outputs, std::span(last.transfers).subspan(last.count));
    }
    device.launch(stream, last);
  }

 private:
  Header describe(const RankOutputs& outputs, std::span<Transfer> transfers = {}) const;
  int list(const RankOutputs& outputs, std::span<Transfer> transfers) const {
    return static_cast<int>(describe(outputs, transfers).count);
  }

  const Rank& rank_;
  std::span<const RankOutputs> outputs_;
};

}  // namespace afdlink::gpu
