#include "arrays.h"

#include <bit>
#include <cstring>

#include "afdlink/base/memory.h"
#include "afdlink/base/pool.h"

namespace afdlink::python {
namespace {

// Below this, malloc keeps its pages too.
constexpr uint64_t kSmallestReused = 64 << 10;
constexpr uint64_t kMostIdleBytes = uint64_t{2} << 30;

// Idle mappings, by the power of two of their size.
class Reserve {
 public:
  std::shared_ptr<Mapping> take(uint64_t bytes) {
    const auto power = std::bit_width(bytes - 1);
    std::unique_ptr<Mapping> mapping = pools_[power].take();
    if (mapping) {
      idle_bytes_ -= mapping->size();
    } else {
      mapping = std::make_unique<Mapping>(Mapping::anonymous(uint64_t{1} << power));
    }
    return {mapping.release(), [this, power](Mapping* released) {
              std::unique_ptr<Mapping> idle(released);
              const uint64_t size = idle->size();
              if (idle_bytes_.fetch_add(size) + size > kMostIdleBytes || !pools_[power].put(std::move(idle)))
                idle_bytes_ -= size;
            }};
  }

 private:
  std::array<Pool<Mapping>, 64> pools_;
  std::atomic<uint64_t> idle_bytes_ = 0;
};

template <typename Result, typename Array>
Result describe(const Array& array) {
  const nb::dlpack::dtype dtype = array.dtype();
  const Result tensor{
      array.data(), {dtype.code, dtype.bits, dtype.lanes}, Shape(std::span(array.shape_ptr(), array.ndim()))};
  int64_t stride = 1;
  for (size_t dim = array.size() == 0 ? 0 : array.ndim(); dim-- > 0; stride *= tensor.shape[dim]) {
    if (tensor.shape[dim] != 1 && array.stride(dim) != stride) throw InvalidArgument("out must be contiguous");
  }
  return tensor;
}

const auto& on_cpu(const auto& array) {
  if (array.device_type() != nb::device::cpu::value)
    throw InvalidArgument("a tensor is not in CPU memory, and the rank is");
  return array;
}

}  // namespace

Tensor unchecked_tensor(const Input& array) { return describe<Tensor>(array); }
MutableTensor unchecked_tensor(const Output& array) { return describe<MutableTensor>(array); }
Tensor tensor_of(const Input& array) { return describe<Tensor>(on_cpu(array)); }
MutableTensor tensor_of(const Output& array) { return describe<MutableTensor>(on_cpu(array)); }

Kept allocate(Dtype dtype, const Shape& shape) {
  const uint64_t bytes = byte_size(dtype, shape).value_or(0);
  if (bytes < kSmallestReused) {
    const std::shared_ptr<void> memory(::operator new(bytes, std::align_val_t{kCacheLine}),
                                       [](void* data) { ::operator delete(data, std::align_val_t{kCacheLine}); });
    return {{memory.get(), dtype, shape}, memory};
  }
  static auto* const reserve = new Reserve;  // Never destroyed: tensors may outlive this module's statics.
  const std::shared_ptr<Mapping> mapping = reserve->take(bytes);
  return {{mapping->data(), dtype, shape}, mapping};
}

Kept copy_of(const Tensor& tensor) {
  Kept copy = allocate(tensor.dtype, tensor.shape);
  copy_into(copy.tensor, tensor);
  return copy;
}

Kept borrow(const Tensor& tensor, std::shared_ptr<const void> owner) {
  return {{const_cast<void*>(tensor.data), tensor.dtype, tensor.shape}, std::move(owner)};
}

void copy_into(const MutableTensor& target, const Tensor& source) {
  expect_tensor("a tensor in out", target, source.dtype, source.shape);
  if (const uint64_t bytes = byte_size(source.dtype, source.shape).value_or(0))
    std::memcpy(target.data, source.data, bytes);
}

nb::object to_capsule(Kept kept, const DlpackDevice& device) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule owner(new Owner(std::move(kept.owner)),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const auto& [data, dtype, shape] = kept.tensor;
  std::array<size_t, Shape::kMaxDims> dims{};
  std::ranges::copy(shape.dims(), dims.begin());
  return Output(data, shape.size(), dims.data(), owner, nullptr, {dtype.code, dtype.bits, dtype.lanes},
                std::get<0>(device), std::get<1>(device))
      .cast(nb::rv_policy::reference);
}

}  // namespace afdlink::python
