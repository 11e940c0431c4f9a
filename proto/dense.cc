#include "afdlink/proto/dense.h"

#include <bit>

namespace afdlink {
namespace {

struct TensorWord {
  Dtype dtype;
  uint32_t dims;
};

// From back to front: the caller has most likely just written the end, which is still in cache, and the reader will
// start at the front.
void copy_in(std::byte* target, const void* source, uint64_t bytes) {
  constexpr uint64_t kPiece = 256 << 10;
  for (uint64_t end = bytes; end != 0;) {
    const uint64_t start = (end - 1) / kPiece * kPiece;
    std::memcpy(target + start, static_cast<const std::byte*>(source) + start, end - start);
    end = start;
  }
}

}  // namespace

DensePlan::DensePlan(std::span<const Tensor> tensors, std::byte* block, uint64_t room, const char* room_name)
    : tensors_(tensors), block_(block), room_(room) {
  if (tensors.size() > kMaxTensors) {
    throw InvalidArgument("{} tensors were given; the limit is {}", tensors.size(), kMaxTensors);
  }
  uint64_t total = 0;
  uint64_t offset = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<uint64_t> bytes = byte_size(tensors[i].dtype, tensors[i].shape);
    if (!bytes) throw InvalidArgument("tensor {} has the impossible shape {}", i, to_string(tensors[i].shape));
    offsets_[i] = offset;
    bytes_[i] = *bytes;
    offset += whole_lines(*bytes);
    total += *bytes;
  }
  if (total > room)
    throw InvalidArgument("the tensors have {} bytes, and the group's {} is {}", total, room_name, room);
}

void DensePlan::locate(std::span<MutableTensor> places) const {
  for (size_t i = 0; i < tensors_.size(); ++i) places[i] = {block_ + offsets_[i], tensors_[i].dtype, tensors_[i].shape};
}

void DensePlan::check_sources() const {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const auto* data = static_cast<const std::byte*>(tensors_[i].data);
    if (bytes_[i] == 0 || data == block_ + offsets_[i]) continue;
    if (data == nullptr) throw InvalidArgument("tensor {} has no data", i);
    if (std::less()(data, block_ + dense_block_bytes(room_)) && std::less()(block_, data + bytes_[i])) {
      throw InvalidArgument("tensor {} lies in the block, but not in its own place; pass what reserve returned", i);
    }
  }
}

void DensePlan::write(Header& header) const {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i].data != block_ + offsets_[i]) copy_in(block_ + offsets_[i], tensors_[i].data, bytes_[i]);
  }
  describe(header);
}

void DensePlan::describe(Header& header) const {
  size_t words = 0;
  uint64_t end = 0;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Tensor& tensor = tensors_[i];
    end = offsets_[i] + bytes_[i];
    header.detail[words++] =
        std::bit_cast<uint64_t>(TensorWord{tensor.dtype, static_cast<uint32_t>(tensor.shape.size())});
    for (const int64_t dim : tensor.shape.dims()) header.detail[words++] = dim;
  }
  header.kind = Kind::kDense;
  header.count = tensors_.size();
  header.payload_bytes = end;
  header.detail_words = words;
}

bool read_dense(const Header& header, const std::byte* block, uint64_t block_bytes,
                std::array<Tensor, kMaxTensors>& tensors) {
  if (header.count > kMaxTensors || header.payload_bytes > block_bytes) return false;
  std::span detail(reinterpret_cast<const int64_t*>(header.detail.data()), header.detail_words);
  uint64_t offset = 0;
  for (Tensor& tensor : std::span(tensors).first(header.count)) {
    if (detail.empty()) return false;
    const auto word = std::bit_cast<TensorWord>(detail[0]);
    if (word.dims > Shape::kMaxDims || word.dims >= detail.size()) return false;
    tensor = {block + offset, word.dtype, Shape(detail.subspan(1, word.dims))};
    detail = detail.subspan(1 + word.dims);
    const std::optional<uint64_t> bytes = byte_size(tensor.dtype, tensor.shape);
    if (!bytes || offset + *bytes > header.payload_bytes) return false;
    offset += whole_lines(*bytes);
  }
  return true;
}

}  // namespace afdlink
