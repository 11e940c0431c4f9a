// What the bindings of CPU and GPU ranks share.
#pragma once

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "afdlink/client/afdlink.h"
#include "arrays.h"

namespace afdlink::python {

using nb::literals::operator""_a;
using Limit = std::optional<double>;
using Ranks = std::optional<std::vector<int64_t>>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
// Each is (a tensor of the dtype, the shape).
using Likes = std::vector<std::tuple<Input, std::vector<int64_t>>>;

// A number that is out of range is the caller's error, not a TypeError.
inline int narrow(const char* what, int64_t value) {
  check_range(what, value, INT_MIN, INT_MAX);
  return static_cast<int>(value);
}

inline std::optional<int> narrow(const char* what, std::optional<int64_t> value) {
  return value ? std::optional(narrow(what, *value)) : std::nullopt;
}

inline std::vector<int> narrow(const char* what, const std::vector<int64_t>& values) {
  std::vector<int> narrowed(values.size());
  std::ranges::transform(values, narrowed.begin(), [&](int64_t value) { return narrow(what, value); });
  return narrowed;
}

class RankList {
 public:
  RankList(const char* what, const Ranks& ranks) : ranks_(ranks ? std::optional(narrow(what, *ranks)) : std::nullopt) {}
  std::optional<std::span<const int>> span() const { return ranks_; }

 private:
  std::optional<std::vector<int>> ranks_;
};

inline TimeLimit limit(Limit seconds) { return seconds ? TimeLimit(*seconds) : std::nullopt; }

template <typename Function>
auto without_gil(Function&& function) {
  const nb::gil_scoped_release release;
  return function();
}

inline RankOptions rank_options(const std::string& socket, Limit timeout) {
  // Only the main thread runs signal handlers.
  const auto main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  return {socket, limit(timeout), [main_thread] {
            if (PyThread_get_thread_ident() != main_thread) return;
            const nb::gil_scoped_acquire gil;
            if (PyErr_CheckSignals() != 0) throw nb::python_error();
          }};
}

inline FfnOptions ffn_options(const std::string& socket, Limit timeout, std::optional<int64_t> max_batch_rows,
                              double linger, double sum_wait) {
  check_range("max_batch_rows", max_batch_rows.value_or(0), 0, INT64_MAX);
  return {rank_options(socket, timeout), max_batch_rows, Seconds(linger), Seconds(sum_wait)};
}

inline std::vector<Tensor> tensors_like(const Likes& likes) {
  std::vector<Tensor> tensors;
  for (const auto& [sample, shape] : likes) tensors.push_back({nullptr, tensor_of(sample).dtype, Shape(shape)});
  return tensors;
}

inline nb::list lend(std::span<const MutableTensor> tensors, const std::shared_ptr<const void>& owner,
                     const DlpackDevice& device = kCpu) {
  nb::list capsules;
  for (const MutableTensor& tensor : tensors) capsules.append(to_capsule({tensor, owner}, device));
  return capsules;
}

inline nb::tuple to_tuple(const afdlink_row_format& format) {
  return nb::make_tuple(format.value_bytes, format.scales_offset, format.scale_bytes, format.row_stride,
                        format.reply_row_bytes);
}

// The fields of a Plan in _plan.py.
inline nb::tuple lend_plan(const afdlink_plan& plan, const std::shared_ptr<const void>& owner,
                           const DlpackDevice& device) {
  static_assert(sizeof(afdlink_blocks) == 3 * sizeof(int64_t));
  const Shape picks{plan.senders, plan.max_tokens, plan.topk};
  const std::array<MutableTensor, 6> tensors{{{plan.blocks, kInt64, {plan.senders, 3}},
                                              {plan.local_ids, kInt32, picks},
                                              {plan.weights, kFloat32, picks},
                                              {plan.token_offsets, kInt32, picks},
                                              {plan.reply_rows, kInt32, {plan.senders, plan.max_tokens}},
                                              {plan.sources, kInt32, {plan.rows, 2}}}};
  return nb::make_tuple(nb::bytes(&plan, sizeof plan), to_tuple(plan.format), lend(tensors, owner, device));
}

inline nb::list to_list(std::span<const OpenRequest> requests) {
  nb::list list;
  for (const auto& [sender, stage, layer] : requests) list.append(nb::make_tuple(sender, stage, layer));
  return list;
}

// The fields of a Timings in _timings.py.
template <typename Role>
nb::tuple timings(const Role& self, const Handle& handle) {
  const auto [pack, pairs, combine, total] = self.timings(handle);
  nb::dict by_rank;
  for (const auto& [rank, wire, queue, compute] : pairs) {
    by_rank[nb::int_(rank)] = nb::make_tuple(wire.count(), queue.count(), compute.count());
  }
  return nb::make_tuple(pack.count(), by_rank, combine.count(), total.count());
}

template <typename Role>
nb::class_<Role> bind_rank(nb::module_& module, const char* name) {
  return nb::class_<Role>(module, name)
      .def(
          "wait_ready", [](Role& self, Limit timeout) { self.wait_ready(limit(timeout)); }, "timeout"_a.none(),
          WithoutGil())
      .def("check", &Role::check)
      .def("close", &Role::close, WithoutGil());
}

void bind_gpu(nb::module_& module);

}  // namespace afdlink::python
