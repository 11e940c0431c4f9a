#include "afdlink/client/rows.h"

#include "afdlink/base/bits.h"
#include "afdlink/base/error.h"
#include "afdlink/kernels/cpu/plan.h"

namespace afdlink {

Dtype value_dtype(const RoutedLayout& layout) {
  if (!layout.quantised()) return dtype_of(layout.dtype);
  if (layout.format().value_bits == 4) return kUint8;
  return layout.wire == Wire::kInt8 ? kInt8 : layout.wire == Wire::kFp8Fnuz ? kFp8E4m3Fnuz : kFp8E4m3;
}

Dtype scale_dtype(const RoutedLayout& layout) {
  if (layout.format().scale_size == sizeof(float)) return kFloat32;
  return layout.wire == Wire::kFp8Ue8m0 ? kInt32 : layout.wire == Wire::kNvfp4 ? kFp8E4m3 : kUint8;
}

void allocate_offsets(afdlink_plan& plan, Layout layout, int align) {
  const Arrangement arrangement = arrangement_of(layout, align);
  check_range("senders", plan.senders, 0, kMaxAttentionRanks);
  check_range("max_tokens", plan.max_tokens, 0, kMaxTokens);
  check_range("topk", plan.topk, 1, kMaxTopk);
  check_range("experts", plan.experts, 0, kMaxExperts);
  const uint64_t rows =
      arrangement.capacity(static_cast<uint64_t>(plan.senders) * plan.max_tokens, plan.topk, plan.experts);
  check_range("the rows of a batch", static_cast<int64_t>(rows), 0, INT32_MAX);
  for (int32_t sender = 0; sender < plan.senders; ++sender) {
    check_range("a sender's tokens", plan.blocks[sender].tokens, 0, plan.max_tokens);
    for (int32_t token = 0; token < plan.blocks[sender].tokens; ++token) {
      const int32_t* first = plan.local_ids + afdlink_plan_pick(&plan, sender, token, 0);
      for (const int32_t* id = first; id != first + plan.topk; ++id) {
        check_range("a local id", *id, -1, plan.experts - 1);
        if (*id >= 0 && std::find(first, id, *id) != id)
          throw InvalidArgument("token {} of sender {} has local id {} twice", token, sender, *id);
      }
    }
  }
  kernels::allocate_rows(plan, arrangement);
}

RowShapes::RowShapes(const RoutedLayout& layout, uint64_t experts, const Arrangement& arrangement, uint64_t rows)
    : layout_(layout),
      experts_(static_cast<int64_t>(experts)),
      arrangement_(arrangement),
      rows_(static_cast<int64_t>(rows)) {
  check_range("the rows of a batch", rows_, 0, INT32_MAX);
  if (arrangement.column_major_scales && layout.scale_bytes() % sizeof(int32_t) != 0) {
    throw InvalidArgument("column-major scales go four bytes at a time, and a row has {}", layout.scale_bytes());
  }
}

Shape RowShapes::with_columns(int64_t columns) const {
  if (arrangement_.layout != Layout::kMasked) return {rows_, columns};
  return {experts_, experts_ == 0 ? 0 : rows_ / experts_, columns};
}

RowTensors RowShapes::tensors() const {
  const auto columns = [](uint64_t bytes, Dtype dtype) { return static_cast<int64_t>(bytes * 8 / dtype.bits); };
  const Dtype values = value_dtype(layout_);
  RowTensors like{.tokens = MutableTensor{nullptr, values, with_columns(columns(layout_.value_bytes(), values))}};
  if (layout_.quantised()) {
    const Dtype own = scale_dtype(layout_);
    const Dtype dtype = arrangement_.column_major_scales && own != kFloat32 ? kInt32 : own;
    Shape shape = with_columns(columns(layout_.scale_bytes(), dtype));
    if (const size_t last = shape.size() - 1; arrangement_.column_major_scales) {
      const auto stride = static_cast<int64_t>(round_up(shape[last - 1], 4));
      shape = last == 1 ? Shape{shape[1], stride} : Shape{shape[0], shape[2], stride};
    }
    like.scales = {nullptr, dtype, shape};
  }
  if (arrangement_.layout == Layout::kContiguous) like.m_indices = {nullptr, kInt32, {rows_}};
  if (arrangement_.layout == Layout::kTokens) {
    like.topk_ids = {nullptr, kInt32, with_columns(static_cast<int64_t>(layout_.topk))};
    like.topk_weights = {nullptr, kFloat32, like.topk_ids->shape};
  }
  return like;
}

RowTargets RowShapes::check(const RowTensors& given) const {
  const RowTensors like = tensors();
  const bool masked = arrangement_.layout == Layout::kMasked;
  for (const auto& [name, member] : RowTensors::kFields) {
    const std::optional<MutableTensor>& tensor = given.*member;
    if (!tensor) continue;
    if (!(like.*member)) {
      throw InvalidArgument("a {} batch whose wire is {} has no {}", to_string(arrangement_.layout),
                            to_string(layout_.wire), name);
    }
    std::array<int64_t, Shape::kMaxDims> dims{};
    const Shape& needed = (like.*member)->shape;
    std::ranges::copy(needed.dims(), dims.begin());
    const size_t row_dim = member == &RowTensors::scales && arrangement_.column_major_scales ? 1 : 0;
    if (!masked && tensor->shape.size() == needed.size())
      dims[row_dim] = std::max(dims[row_dim], tensor->shape[row_dim]);
    expect_tensor(name, *tensor, (like.*member)->dtype, Shape({dims.data(), needed.size()}));
  }

  const auto data = [](const std::optional<MutableTensor>& tensor) { return tensor ? tensor->data : nullptr; };
  RowTargets targets{.tokens = static_cast<std::byte*>(data(given.tokens)),
                     .scales = static_cast<std::byte*>(data(given.scales)),
                     .m_indices = static_cast<int32_t*>(data(given.m_indices)),
                     .topk_ids = static_cast<int32_t*>(data(given.topk_ids)),
                     .topk_weights = static_cast<float*>(data(given.topk_weights))};
  if (given.scales && arrangement_.column_major_scales) {
    targets.scale_stride = given.scales->shape[given.scales->shape.size() - 1];
    targets.slab_rows = masked ? outputs()[1] : targets.scale_stride;
  }
  return targets;
}

}  // namespace afdlink
