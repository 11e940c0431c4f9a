// Between DLPack arrays and afdlink's tensors.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <tuple>

#include "afdlink/proto/tensor.h"

namespace afdlink::python {

namespace nb = nanobind;

using Input = nb::ndarray<nb::ro, nb::c_contig>;
using Output = nb::ndarray<>;

// They throw InvalidArgument for memory that is not the CPU's, or not contiguous.
Tensor tensor_of(const Input& array);
MutableTensor tensor_of(const Output& array);
// The same, on whatever device.
Tensor unchecked_tensor(const Input& array);
MutableTensor unchecked_tensor(const Output& array);

// A tensor, and what keeps its memory alive.
struct Kept {
  MutableTensor tensor;
  std::shared_ptr<const void> owner;
};

// Memory for a tensor that the caller will own. Large blocks are reused, since faulting fresh pages in takes longer
// than the exchange that fills them. These two need no GIL.
Kept allocate(Dtype dtype, const Shape& shape);
Kept copy_of(const Tensor& tensor);

Kept borrow(const Tensor& tensor, std::shared_ptr<const void> owner);
void copy_into(const MutableTensor& target, const Tensor& source);

using DlpackDevice = std::tuple<int, int>;  // Type and index.
inline constexpr DlpackDevice kCpu{nb::device::cpu::value, 0};

// A DLPack capsule.
nb::object to_capsule(Kept kept, const DlpackDevice& device = kCpu);

}  // namespace afdlink::python
