// afdlink._native: the C++ API on DLPack capsules. The package's Python files give it its public form.
#include "afdlink/proto/block.h"
#include "binding.h"

namespace afdlink::python {
namespace {

using OutputsByRank = std::optional<std::map<int, std::vector<Output>>>;
using KeptByRank = std::vector<std::pair<int, std::vector<Kept>>>;

std::vector<Tensor> tensors_of(const std::vector<Input>& arrays) {
  std::vector<Tensor> tensors;
  tensors.reserve(arrays.size());
  for (const Input& array : arrays) tensors.push_back(tensor_of(array));
  return tensors;
}

// Copies dense tensors into `out`, and returns nothing; or borrows them from a `lender`; or copies them to new memory.
KeptByRank keep(std::span<const RankTensors> all, const OutputsByRank& out, const std::shared_ptr<const void>& lender) {
  KeptByRank kept;
  for (const auto& [rank, tensors] : all) {
    if (out) {
      const auto targets = out->find(rank);
      if (targets == out->end() || targets->second.size() != tensors.size()) {
        throw InvalidArgument("out needs {} tensors for rank {}", tensors.size(), rank);
      }
      for (size_t i = 0; i < tensors.size(); ++i) copy_into(tensor_of(targets->second[i]), tensors[i]);
    }
    auto& own = kept.emplace_back(rank, std::vector<Kept>()).second;
    for (const Tensor& tensor : tensors.first(out ? 0 : tensors.size())) {
      own.push_back(lender ? borrow(tensor, lender) : copy_of(tensor));
    }
  }
  return kept;
}

nb::dict to_dict(KeptByRank&& all) {
  nb::dict by_rank;
  for (auto& [rank, tensors] : all) {
    nb::list capsules;
    for (Kept& tensor : tensors) capsules.append(to_capsule(std::move(tensor)));
    by_rank[nb::int_(rank)] = capsules;
  }
  return by_rank;
}

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    constexpr std::array kNames{"InvalidArgument", "Timeout", "PeerLost", "RemoteError", "SpecMismatch", "Unavailable"};
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object type =
          nb::module_::import_("afdlink._errors").attr(kNames.at(static_cast<size_t>(error.code())));
      const std::string_view text = error.what();  // A peer's reason may have been cut inside a character.
      PyErr_SetObject(type.ptr(), nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")).ptr());
    }
  });
}

void bind_group(nb::module_& module) {
  nb::class_<Moe>(module, "Moe")
      .def("__init__", [](Moe* self, int64_t experts, int64_t topk, const std::string& wire,
                          const std::vector<std::vector<int64_t>>& placement, const std::string& activation,
                          const std::vector<std::vector<int64_t>>& reduce_groups) {
        Moe moe{narrow("experts", experts), narrow("topk", topk), parse_wire(wire), {}, activation};
        for (const auto& ids : placement) moe.placement.push_back(narrow("an expert id in placement", ids));
        for (const auto& ranks : reduce_groups) moe.reduce_groups.push_back(narrow("a rank in reduce_groups", ranks));
        new (self) Moe(std::move(moe));
      });

  nb::class_<Group>(module, "Group")
      .def(
          "__init__",
          [](Group* self, const std::string& name, int64_t attention_ranks, int64_t ffn_ranks, int64_t hidden,
             int64_t max_tokens, int64_t stages, const std::string& dtype, const std::optional<Moe>& moe,
             std::optional<int64_t> request_bytes, std::optional<int64_t> reply_bytes) {
            check_range("request_bytes", request_bytes.value_or(0), 0, kMaxOutboxBytes);
            check_range("reply_bytes", reply_bytes.value_or(0), 0, kMaxOutboxBytes);
            new (self) Group(resolved({name, narrow("attention_ranks", attention_ranks), narrow("ffn_ranks", ffn_ranks),
                                       narrow("hidden", hidden), narrow("max_tokens", max_tokens),
                                       narrow("stages", stages), parse_float(dtype), moe, request_bytes, reply_bytes}));
          },
          "name"_a, "attention_ranks"_a, "ffn_ranks"_a, "hidden"_a, "max_tokens"_a, "stages"_a, "dtype"_a,
          "moe"_a.none(), "request_bytes"_a.none(), "reply_bytes"_a.none())
      .def("experts",
           [](const Group& self, int64_t rank) {
             check_range("the FFN rank", rank, 0, self.ffn_ranks - 1);
             return self.moe ? self.moe->placement[rank] : std::vector<int>();
           })
      .def("memory",
           [](const Group& self, bool ffn) {
             const Role role = ffn ? Role::kFfn : Role::kAttention;
             return nb::make_tuple(outbox_layout(self, role).total_bytes(), mirror_layout(self, role).total_bytes());
           })
      .def("row_format", [](const Group& self) { return to_tuple(routed_layout(self).row_format()); })
      .def("capacity", [](const Group& self, int64_t rank, int64_t align, const std::string& layout) {
        return capacity(self, narrow("the FFN rank", rank), narrow("align", align), parse_layout(layout));
      });
}

nb::object combine(Attention& self, const Handle& handle, const std::optional<Output>& out, Limit timeout) {
  const Group& group = self.group();
  Kept result = out ? Kept{tensor_of(*out)} : allocate(dtype_of(group.dtype), {handle.tokens, group.hidden});
  without_gil([&] { self.combine(handle, result.tensor, limit(timeout)); });
  return out ? nb::none() : to_capsule(std::move(result));
}

nb::dict wait(Attention& self, const Handle& handle, const OutputsByRank& out, bool copy, Limit timeout) {
  KeptByRank kept;
  const auto consume = [&](Attention::Replies replies) {
    kept = keep(replies, out, copy ? nullptr : self.pin_replies(handle.stage));
  };
  without_gil([&] { self.wait(handle, consume, limit(timeout)); });
  return to_dict(std::move(kept));
}

void bind_attention(nb::module_& module) {
  nb::class_<Handle>(module, "Handle", "Names one request.")
      .def_ro("stage", &Handle::stage)
      .def_ro("layer", &Handle::layer)
      .def_ro("tokens", &Handle::tokens);

  bind_rank<Attention>(module, "Attention")
      .def("__init__",
           [](Attention* self, const Group& group, int64_t rank, const std::string& socket, double timeout) {
             const RankOptions options = rank_options(socket, timeout);
             without_gil([&] { new (self) Attention(group, narrow("the rank", rank), options); });
           })
      .def(
          "dispatch",
          [](Attention& self, const Input& x, const Input& ids, const Input& weights, int64_t stage, int64_t layer,
             const std::optional<Input>& scales) {
            return self.dispatch(tensor_of(x), tensor_of(ids), tensor_of(weights),
                                 {narrow("stage", stage), narrow("layer", layer),
                                  scales ? std::optional(tensor_of(*scales)) : std::nullopt});
          },
          "x"_a, "ids"_a, "weights"_a, "stage"_a, "layer"_a, "scales"_a.none(), WithoutGil())
      .def("combine", combine, "handle"_a, "out"_a.noconvert().none(), "timeout"_a.none())
      .def(
          "send",
          [](Attention& self, const std::vector<Input>& tensors, int64_t stage, int64_t layer, const Ranks& to) {
            const RankList ranks("a rank in `to`", to);
            return self.send(tensors_of(tensors), {narrow("stage", stage), narrow("layer", layer), ranks.span()});
          },
          "tensors"_a, "stage"_a, "layer"_a, "to"_a.none(), WithoutGil())
      .def("wait", wait, "handle"_a, "out"_a.noconvert().none(), "copy"_a, "timeout"_a.none())
      .def("reserve",
           [](const std::shared_ptr<Attention>& self, const Likes& likes, int64_t stage) {
             return lend(self->reserve(tensors_like(likes), narrow("stage", stage)), self);
           })
      .def("timings", timings<Attention>)
      .def("open_request",
           [](const Attention& self, int64_t stage) { return self.open_request(narrow("stage", stage)); })
      .def("cancel", &Attention::cancel, WithoutGil());
}

// Returns the capsules of (tokens, scales), or None for what went into the caller's own.
nb::tuple gather(Batch& self, const std::optional<Output>& tokens_out, const std::optional<Output>& scales_out) {
  const auto place = [](const Tensor& like, const std::optional<Output>& out) {
    return out ? Kept{tensor_of(*out)} : allocate(like.dtype, like.shape);
  };
  const RowTensors like = self.shapes().tensors();
  const Kept tokens = place(like.tokens.value_or(MutableTensor{}), tokens_out);
  std::optional<Kept> scales;
  if (like.scales || scales_out) scales = place(like.scales.value_or(MutableTensor{}), scales_out);
  without_gil([&] { self.gather(tokens.tensor, scales ? std::optional(scales->tensor) : std::nullopt); });
  return nb::make_tuple(tokens_out ? nb::none() : to_capsule(tokens),
                        scales && !scales_out ? to_capsule(*scales) : nb::none());
}

// The same for what `receive` has gathered into the batch's own memory.
nb::tuple gathered(const std::shared_ptr<Batch>& self) {
  const std::optional<MutableTensor> scales = self->scales();
  return nb::make_tuple(to_capsule({self->tokens(), self}), scales ? to_capsule({*scales, self}) : nb::none());
}

// One of the small tensors, or None if the layout has no such.
template <auto Member>
nb::object gather_map(Batch& self) {
  const std::optional<MutableTensor> like = self.shapes().tensors().*Member;
  if (!like) return nb::none();
  Kept kept = allocate(like->dtype, like->shape);
  RowTensors targets;
  targets.*Member = kept.tensor;
  self.gather(targets);
  return to_capsule(std::move(kept));
}

nb::tuple allocate_offsets(const Input& array, int64_t experts, const std::string& layout_name, int64_t align) {
  const Tensor ids = tensor_of(array);
  if (ids.dtype != kInt32 || ids.shape.size() != 3)
    throw InvalidArgument("local_ids must be int32 [senders, tokens, topk]");
  check_range("experts", experts, 0, kMaxExperts);
  check_range("senders", ids.shape[0], 0, kMaxAttentionRanks);
  check_range("tokens", ids.shape[1], 0, kMaxTokens);
  const Layout layout = parse_layout(layout_name);
  const uint64_t room =
      arrangement_of(layout, narrow("align", align)).capacity(ids.shape[0] * ids.shape[1], ids.shape[2], experts);
  check_range("the rows of a batch", static_cast<int64_t>(room), 0, INT32_MAX);
  std::array results{allocate(kInt32, ids.shape), allocate(kInt32, {static_cast<int64_t>(room), 2}),
                     allocate(kInt64, {experts}), allocate(kInt64, {experts})};
  std::vector<afdlink_blocks> blocks(ids.shape[0], {.tokens = static_cast<int32_t>(ids.shape[1])});
  std::vector<int32_t> reply_rows(ids.shape[0] * ids.shape[1]);
  afdlink_plan plan{.senders = static_cast<int32_t>(ids.shape[0]),
                    .max_tokens = static_cast<int32_t>(ids.shape[1]),
                    .topk = narrow("topk", ids.shape[2]),
                    .experts = static_cast<int32_t>(experts),
                    .blocks = blocks.data(),
                    .local_ids = static_cast<int32_t*>(const_cast<void*>(ids.data)),
                    .token_offsets = static_cast<int32_t*>(results[0].tensor.data),
                    .reply_rows = reply_rows.data(),
                    .sources = static_cast<afdlink_source*>(results[1].tensor.data),
                    .offsets = static_cast<int64_t*>(results[2].tensor.data),
                    .counts = static_cast<int64_t*>(results[3].tensor.data)};
  std::fill_n(plan.sources, room, afdlink_source{-1, -1});
  afdlink::allocate_offsets(plan, layout, static_cast<int>(align));
  results[1].tensor.shape = {plan.rows, 2};
  return nb::make_tuple(to_capsule(results[0]), to_capsule(results[1]), to_capsule(results[2]), to_capsule(results[3]));
}

template <typename Integer>
nb::object integers(std::span<const Integer> values) {
  Kept kept = allocate(kInt64, {std::ssize(values)});
  std::ranges::copy(values, static_cast<int64_t*>(kept.tensor.data));
  return to_capsule(std::move(kept));
}

void bind_batch(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def_prop_ro("routed", &Batch::routed)
      .def_prop_ro("layer", &Batch::layer)
      .def_prop_ro("rows", &Batch::rows)
      .def("requests", [](const Batch& self) { return to_list(self.requests()); })
      .def("experts", [](const Batch& self) { return integers(self.experts()); })
      .def("offsets", [](const Batch& self) { return integers(self.offsets()); })
      .def("counts", [](const Batch& self) { return integers(self.counts()); })
      .def("gathered", gathered)
      .def("m_indices", gather_map<&RowTensors::m_indices>)
      .def("topk_ids", gather_map<&RowTensors::topk_ids>)
      .def("topk_weights", gather_map<&RowTensors::topk_weights>)
      .def("gather", gather, "tokens"_a.noconvert().none(), "scales"_a.noconvert().none())
      .def(
          "tensors",
          [](const Batch& self, const OutputsByRank& out, bool copy) {
            return to_dict(without_gil([&] { return keep(self.tensors(), out, copy ? nullptr : self.pin_tensors()); }));
          },
          "out"_a.noconvert().none(), "copy"_a);
}

void respond_dense(Ffn& self, Batch& batch, const std::map<int, std::vector<Input>>& replies) {
  std::vector<std::vector<Tensor>> tensors;
  std::vector<RankTensors> by_sender;
  by_sender.reserve(replies.size());
  for (const auto& [sender, arrays] : replies) by_sender.push_back({sender, tensors.emplace_back(tensors_of(arrays))});
  self.respond(batch, by_sender);
}

void bind_ffn(nb::module_& module) {
  bind_rank<Ffn>(module, "Ffn")
      .def(
          "__init__",
          [](Ffn* self, const Group& group, int64_t rank, const std::string& socket, double timeout,
             std::optional<int64_t> max_batch_rows, double linger, double sum_wait) {
            const FfnOptions options = ffn_options(socket, timeout, max_batch_rows, linger, sum_wait);
            without_gil([&] { new (self) Ffn(group, narrow("the rank", rank), options); });
          },
          "group"_a, "rank"_a, "socket"_a, "timeout"_a, "max_batch_rows"_a.none(), "linger"_a, "sum_wait"_a)
      .def(
          "receive",
          [](Ffn& self, std::optional<int64_t> stage, const Ranks& senders, const std::string& layout, int64_t align,
             bool column_major, bool gather, Limit timeout) {
            const RankList ranks("a rank in senders", senders);
            return self.receive({.stage = narrow("stage", stage),
                                 .senders = ranks.span(),
                                 .layout = parse_layout(layout),
                                 .align = narrow("align", align),
                                 .column_major_scales = column_major,
                                 .gather = gather,
                                 .timeout = limit(timeout)});
          },
          "stage"_a.none(), "senders"_a.none(), "layout"_a, "align"_a, "column_major"_a, "gather"_a, "timeout"_a.none(),
          WithoutGil())
      .def(
          "respond_routed", [](Ffn& self, Batch& batch, const Input& y) { self.respond(batch, tensor_of(y)); },
          WithoutGil())
      .def("respond_dense", respond_dense, WithoutGil())
      .def("fail", [](Ffn& self, Batch& batch, const std::string& reason) { self.fail(batch, reason); })
      .def("plan",
           [](Ffn& self, const std::shared_ptr<Batch>& batch) { return lend_plan(self.plan(*batch), batch, kCpu); })
      .def("commit", &Ffn::commit)
      .def("put_back", &Ffn::put_back)
      .def("reserve",
           [](Ffn& self, const std::shared_ptr<Batch>& batch, int64_t sender, const Likes& likes) {
             return lend(self.reserve(*batch, narrow("the sender", sender), tensors_like(likes)), batch);
           })
      .def("pending", [](const Ffn& self) { return to_list(self.pending()); });
}

}  // namespace
}  // namespace afdlink::python

NB_MODULE(_native, module) {
  using namespace afdlink::python;  // NOLINT(google-build-using-namespace)
  nb::set_leak_warnings(false);     // A daemon thread may hold a rank when the interpreter exits.
  bind_errors();
  bind_group(module);
  bind_attention(module);
  bind_batch(module);
  bind_ffn(module);
  bind_gpu(module);
  module.def("allocate_offsets", afdlink::python::allocate_offsets);
}
