#include "afdlink/proto/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "afdlink/base/error.h"

namespace afdlink {

void Shape::refuse(size_t dims) {
  throw InvalidArgument("a tensor has {} dimensions; the limit is {}", dims, kMaxDims);
}

std::string to_string(Dtype dtype) {
  constexpr std::array kFamilies{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  if (dtype == kFp8E4m3) return "float8_e4m3fn";
  if (dtype.code < kFamilies.size() && dtype.lanes == 1) return fmt::format("{}{}", kFamilies[dtype.code], dtype.bits);
  return fmt::format("DLPack type {} of {} x {} bits", dtype.code, dtype.lanes, dtype.bits);
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape.dims(), ", ")); }

void expect_tensor(const char* name, const Tensor& tensor, Dtype dtype, const Shape& shape) {
  if (tensor.dtype != dtype || tensor.shape != shape) {
    throw InvalidArgument("{} must be {} {}, not {} {}", name, to_string(dtype), to_string(shape),
                          to_string(tensor.dtype), to_string(tensor.shape));
  }
  if (tensor.data == nullptr && byte_size(dtype, shape) != 0) throw InvalidArgument("{} has no data", name);
}

}  // namespace afdlink
