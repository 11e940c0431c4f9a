// The dense format. The payload is the tensors one after another, each starting on a cache line. The header's detail
// has, for each tensor, one word with its dtype and its number of dimensions, and then one word per dimension.
#pragma once

#include <array>
#include <span>

#include "afdlink/proto/block.h"
#include "afdlink/proto/tensor.h"

namespace afdlink {

inline constexpr size_t kMaxTensors = 8;
static_assert(kMaxTensors * (1 + Shape::kMaxDims) <= Header::kMaxDetailWords);

// The payload that tensors of `room` bytes in all can take up, with their padding.
constexpr uint64_t dense_block_bytes(uint64_t room) { return room + kMaxTensors * kCacheLine; }

// Lays tensors out in a block.
class DensePlan {
 public:
  // Throws InvalidArgument if they do not fit in `room`, which the message calls `room_name`.
  DensePlan(std::span<const Tensor> tensors, std::byte* block, uint64_t room, const char* room_name);

  // Where each tensor goes, for a caller that fills the block itself.
  void locate(std::span<MutableTensor> places) const;
  // Throws InvalidArgument unless `write` can read every tensor.
  void check_sources() const;
  // Copies the tensors that are not in place already, and describes all of them in `header`.
  void write(Header& header) const;
  // For a caller that copies them itself.
  void describe(Header& header) const;
  uint64_t offset(size_t tensor) const { return offsets_[tensor]; }
  uint64_t bytes(size_t tensor) const { return bytes_[tensor]; }

 private:
  std::span<const Tensor> tensors_;
  std::byte* block_;
  uint64_t room_;
  std::array<uint64_t, kMaxTensors> offsets_;
  std::array<uint64_t, kMaxTensors> bytes_;
};

// Points the first `header.count` of `tensors` into a block that another process wrote. Returns false if the header
// does not describe tensors that fit in it.
bool read_dense(const Header& header, const std::byte* block, uint64_t block_bytes,
                std::array<Tensor, kMaxTensors>& tensors);

}  // namespace afdlink
