#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "afdlink/proto/layout.h"

namespace afdlink {

// An element type, numbered as in DLPack, so that dense exchanges carry types that afdlink has no name for.
struct Dtype {
  uint8_t code = 0;
  uint8_t bits = 0;
  uint16_t lanes = 1;

  bool operator==(const Dtype&) const = default;
};

inline constexpr Dtype kInt8{0, 8};
inline constexpr Dtype kInt32{0, 32};
inline constexpr Dtype kInt64{0, 64};
inline constexpr Dtype kUint8{1, 8};
inline constexpr Dtype kFloat16{2, 16};
inline constexpr Dtype kFloat32{2, 32};
inline constexpr Dtype kBfloat16{4, 16};
inline constexpr Dtype kFp8E4m3{10, 8};
inline constexpr Dtype kFp8E4m3Fnuz{11, 8};
inline constexpr Dtype kE8m0{14, 8};
inline constexpr Dtype kFp4Pair{17, 4, 2};

constexpr Dtype dtype_of(Float type) { return std::array{kBfloat16, kFloat16, kFloat32}[static_cast<size_t>(type)]; }

class Shape {
 public:
  static constexpr size_t kMaxDims = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}
  explicit Shape(std::span<const int64_t> dims) : size_(dims.size()) {
    if (size_ > kMaxDims) refuse(size_);
    for (size_t i = 0; i < size_; ++i) dims_[i] = dims[i];
  }

  size_t size() const { return size_; }
  int64_t operator[](size_t index) const { return dims_[index]; }
  std::span<const int64_t> dims() const { return {dims_.data(), size_}; }
  bool operator==(const Shape& other) const { return std::ranges::equal(dims(), other.dims()); }

 private:
  [[noreturn]] static void refuse(size_t dims);

  size_t size_ = 0;
  std::array<int64_t, kMaxDims> dims_{};
};

// Describes contiguous, row-major memory that it does not own. `data` may be null if there are no elements.
struct Tensor {
  const void* data = nullptr;
  Dtype dtype;
  Shape shape;
};

struct MutableTensor {
  void* data = nullptr;
  Dtype dtype;
  Shape shape;

  operator Tensor() const { return {data, dtype, shape}; }  // NOLINT(google-explicit-constructor): it only adds const.
};

// Empty if a dimension is negative or the size overflows.
inline std::optional<uint64_t> byte_size(Dtype dtype, const Shape& shape) {
  int64_t bits = int64_t{dtype.bits} * dtype.lanes;
  for (const int64_t dim : shape.dims()) {
    if (dim < 0 || __builtin_mul_overflow(bits, dim, &bits)) return std::nullopt;
  }
  return (static_cast<uint64_t>(bits) + 7) / 8;
}

// As PyTorch names it, or else "dlpack:CODE:BITS:LANES". `parse_dtype` takes either, and throws InvalidArgument.
std::string to_string(Dtype dtype);
Dtype parse_dtype(std::string_view name);
std::string to_string(const Shape& shape);

// Throws InvalidArgument, naming the argument, unless `tensor` is exactly this.
void expect_tensor(const char* name, const Tensor& tensor, Dtype dtype, const Shape& shape);

}  // namespace afdlink
