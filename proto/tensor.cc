#include "afdlink/proto/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdio>

#include "afdlink/base/error.h"

namespace afdlink {
namespace {

struct Named {
  std::string_view name;
  Dtype dtype;
};
constexpr auto kNames = std::to_array<Named>({{"int8", kInt8},
                                              {"int16", {0, 16}},
                                              {"int32", kInt32},
                                              {"int64", kInt64},
                                              {"uint8", kUint8},
                                              {"uint16", {1, 16}},
                                              {"uint32", {1, 32}},
                                              {"uint64", {1, 64}},
                                              {"float16", kFloat16},
                                              {"float32", kFloat32},
                                              {"float64", {2, 64}},
                                              {"bfloat16", kBfloat16},
                                              {"complex64", {5, 64}},
                                              {"complex128", {5, 128}},
                                              {"bool", {6, 8}},
                                              {"float8_e4m3fn", kFp8E4m3},
                                              {"float8_e4m3fnuz", kFp8E4m3Fnuz},
                                              {"float8_e5m2", {12, 8}},
                                              {"float8_e8m0fnu", kE8m0},
                                              {"float4_e2m1fn_x2", kFp4Pair}});

}  // namespace

void Shape::refuse(size_t dims) {
  throw InvalidArgument("a tensor has {} dimensions; the limit is {}", dims, kMaxDims);
}

std::string to_string(Dtype dtype) {
  const auto* known = std::ranges::find(kNames, dtype, &Named::dtype);
  return known != kNames.end() ? std::string(known->name)
                               : fmt::format("dlpack:{}:{}:{}", dtype.code, dtype.bits, dtype.lanes);
}

Dtype parse_dtype(std::string_view name) {
  if (const auto* known = std::ranges::find(kNames, name, &Named::name); known != kNames.end()) return known->dtype;
  Dtype dtype;
  const std::string text(name);
  // NOLINTNEXTLINE(cert-err34-c): a number that is out of range does not come back the same.
  const int fields = std::sscanf(text.c_str(), "dlpack:%hhu:%hhu:%hu", &dtype.code, &dtype.bits, &dtype.lanes);
  if (fields == 3 && name == fmt::format("dlpack:{}:{}:{}", dtype.code, dtype.bits, dtype.lanes)) return dtype;
  throw InvalidArgument("a dtype must be named as in float32, or as dlpack:CODE:BITS:LANES");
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
