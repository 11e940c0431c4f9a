// The tensors of a routed batch, in each layout and wire format.
#pragma once

#include <array>
#include <optional>

#include "afdlink/proto/group.h"
#include "afdlink/proto/tensor.h"

namespace afdlink {

// With R rows, and in the masked layout [local experts, rows of each] in place of [R]. Each may be left out.
struct RowTensors {
  std::optional<MutableTensor> tokens;  // [R, hidden]; for 4-bit values, uint8 [R, hidden / 2].
  // [R, n], if the wire is quantised. Column-major, it is [n, R rounded up to 4], or [local experts, n, that], and
  // scales of one byte come four to an int32.
  std::optional<MutableTensor> scales;
  std::optional<MutableTensor> m_indices;  // Contiguous: int32 [R], each row's local expert, or -1.
  // The tokens layout: int32 and float32 [R, topk]. The ids are local, and -1 where the expert is not this rank's.
  std::optional<MutableTensor> topk_ids;
  std::optional<MutableTensor> topk_weights;

  struct Field {
    const char* name;
    std::optional<MutableTensor> RowTensors::*member;
  };
  static constexpr std::array<Field, 5> kFields{{{"tokens", &RowTensors::tokens},
                                                 {"scales", &RowTensors::scales},
                                                 {"m_indices", &RowTensors::m_indices},
                                                 {"topk_ids", &RowTensors::topk_ids},
                                                 {"topk_weights", &RowTensors::topk_weights}}};
};

// How a batch of `rows` rows looks on an FFN rank with this many experts.
class RowShapes {
 public:
  // Throws InvalidArgument if the arrangement does not suit the format, or the rows are more than 2^31 - 1.
  RowShapes(const RoutedLayout& layout, uint64_t experts, const Arrangement& arrangement, uint64_t rows);

  int64_t rows() const { return rows_; }
  const Arrangement& arrangement() const { return arrangement_; }
  // The tensors that it has, without data.
  RowTensors tensors() const;
  Shape outputs() const { return with_columns(static_cast<int64_t>(layout_.hidden)); }  // Of `y`.

  // Throws InvalidArgument unless each tensor in `given` has room. Except in the masked layout, it may have more rows.
  RowTargets check(const RowTensors& given) const;

 private:
  Shape with_columns(int64_t columns) const;

  RoutedLayout layout_;
  int64_t experts_;
  Arrangement arrangement_;
  int64_t rows_;
};

// The token-offset allocator, on a plan of the caller's own in host memory. From each sender's `tokens` and `local_ids`
// it sets the other arrays and `rows`; `sources` must have room for the layout's capacity. Throws InvalidArgument if an
// id is out of range or a token has one twice.
void allocate_offsets(afdlink_plan& plan, Layout layout, int align);

// What `dispatch` takes when the rows are quantised already, and what a batch gives.
Dtype value_dtype(const RoutedLayout& layout);
Dtype scale_dtype(const RoutedLayout& layout);

}  // namespace afdlink
