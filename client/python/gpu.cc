// The GPU ranks. Python allocates their outputs and checks each tensor's device, and a stream is its address.
#include "binding.h"

namespace afdlink::python {
namespace {

// NOLINTNEXTLINE(performance-no-int-to-ptr)
gpu::Stream stream_at(uintptr_t address) { return reinterpret_cast<gpu::Stream>(address); }

template <typename Array>
auto unchecked(const std::vector<Array>& arrays) {
  std::vector<decltype(unchecked_tensor(arrays[0]))> tensors;
  tensors.reserve(arrays.size());
  for (const Array& array : arrays) tensors.push_back(unchecked_tensor(array));
  return tensors;
}

// `Entry` is RankTensors or RankOutputs.
template <typename Entry, typename Array>
class ByRank {
 public:
  explicit ByRank(const std::map<int, std::vector<Array>>& arrays) {
    for (const auto& [rank, own] : arrays) entries.push_back({rank, tensors_.emplace_back(unchecked(own))});
  }

  std::vector<Entry> entries;

 private:
  std::vector<decltype(unchecked(std::vector<Array>()))> tensors_;
};
using Outputs = std::map<int, std::vector<Output>>;

// If it is routed, its RowTensors by name, and "sources"; its dense tensors; its index.
using Places = std::tuple<std::optional<std::map<std::string, Output>>, Outputs, Output>;

struct Destination {
  explicit Destination(const Places& places)
      : dense(std::get<1>(places)), value{.tensors = dense.entries, .index = unchecked_tensor(std::get<2>(places))} {
    const auto& named = std::get<0>(places);
    if (!named) return;
    const auto find = [&](const char* name) {
      const auto found = named->find(name);
      return found == named->end() ? std::nullopt : std::optional(unchecked_tensor(found->second));
    };
    RowTensors& rows = value.rows.emplace();
    for (const auto& [name, member] : RowTensors::kFields) rows.*member = find(name);
    value.sources = find("sources");
  }

  ByRank<gpu::RankOutputs, Output> dense;
  gpu::Destination value;
};

// The rows, and each of RowTensors that there is, by name, as its dtype's name and its shape.
nb::tuple describe(const RowShapes& shapes) {
  const RowTensors like = shapes.tensors();
  nb::dict named;
  for (const auto& [name, member] : RowTensors::kFields) {
    const std::optional<MutableTensor>& tensor = like.*member;
    if (tensor)
      named[name] = nb::make_tuple(to_string(tensor->dtype),
                                   std::vector(tensor->shape.dims().begin(), tensor->shape.dims().end()));
  }
  return nb::make_tuple(shapes.rows(), named);
}

// By rank: for each tensor, an empty one of its dtype, and its shape.
nb::dict likes_of(std::span<const RankTensors> all) {
  nb::dict by_rank;
  for (const auto& [rank, tensors] : all) {
    nb::list likes;
    for (const Tensor& tensor : tensors) {
      const std::span dims = tensor.shape.dims();
      likes.append(nb::make_tuple(to_capsule(allocate(tensor.dtype, {0})), std::vector(dims.begin(), dims.end())));
    }
    by_rank[nb::int_(rank)] = likes;
  }
  return by_rank;
}

// stage, senders, layer, max_tokens, layout, align, column_major_scales, timeout
using LockstepFields =
    std::tuple<int64_t, Ranks, std::optional<int64_t>, std::optional<int64_t>, std::string, int64_t, bool, Limit>;

struct Lockstep {
  explicit Lockstep(const LockstepFields& fields) : senders("a rank in senders", std::get<1>(fields)) {
    const auto& [stage, ranks, layer, max_tokens, layout, align, column_major, timeout] = fields;
    value = {narrow("stage", stage), senders.span(),         narrow("layer", layer), narrow("max_tokens", max_tokens),
             parse_layout(layout),   narrow("align", align), column_major,           limit(timeout)};
  }

  RankList senders;
  gpu::Lockstep value;
};

void bind_gpu_attention(nb::module_& module) {
  using gpu::Attention;
  bind_rank<Attention>(module, "GpuAttention")
      .def("__init__",
           [](Attention* self, const Group& group, int64_t rank, const std::string& socket, double timeout,
              const std::string& device, const std::string& memory) {
             const RankOptions options = rank_options(socket, timeout);
             without_gil([&] { new (self) Attention(group, narrow("the rank", rank), {device, memory}, options); });
           })
      .def(
          "dispatch",
          [](Attention& self, uintptr_t stream, const Input& x, const Input& ids, const Input& weights, int64_t stage,
             int64_t layer, const std::optional<Input>& scales) {
            return self.dispatch(stream_at(stream), unchecked_tensor(x), unchecked_tensor(ids),
                                 unchecked_tensor(weights),
                                 {narrow("stage", stage), narrow("layer", layer),
                                  scales ? std::optional(unchecked_tensor(*scales)) : std::nullopt});
          },
          "stream"_a, "x"_a, "ids"_a, "weights"_a, "stage"_a, "layer"_a, "scales"_a.none(), WithoutGil())
      .def(
          "combine",
          [](Attention& self, uintptr_t stream, const Handle& handle, const Output& out, Limit timeout) {
            self.combine(stream_at(stream), handle, unchecked_tensor(out), limit(timeout));
          },
          "stream"_a, "handle"_a, "out"_a.noconvert(), "timeout"_a.none(), WithoutGil())
      .def(
          "send",
          [](Attention& self, uintptr_t stream, const std::vector<Input>& tensors, int64_t stage, int64_t layer,
             const Ranks& to) {
            const RankList ranks("a rank in `to`", to);
            return self.send(stream_at(stream), unchecked(tensors),
                             {narrow("stage", stage), narrow("layer", layer), ranks.span()});
          },
          "stream"_a, "tensors"_a, "stage"_a, "layer"_a, "to"_a.none(), WithoutGil())
      .def(
          "wait",
          [](Attention& self, uintptr_t stream, const Handle& handle, const Outputs& out, Limit timeout) {
            self.wait(stream_at(stream), handle, ByRank<gpu::RankOutputs, Output>(out).entries, limit(timeout));
          },
          "stream"_a, "handle"_a, "out"_a.noconvert(), "timeout"_a.none(), WithoutGil())
      .def(
          "peek",
          [](Attention& self, uintptr_t stream, const Handle& handle, Limit timeout) {
            return likes_of(without_gil([&] { return self.peek(stream_at(stream), handle, limit(timeout)); }));
          },
          "stream"_a, "handle"_a, "timeout"_a.none())
      .def("reserve",
           [](const std::shared_ptr<Attention>& self, const Likes& likes, int64_t stage, const DlpackDevice& device) {
             return lend(self->reserve(tensors_like(likes), narrow("stage", stage)), self, device);
           })
      .def("timings", timings<Attention>)
      .def("open_request",
           [](const Attention& self, int64_t stage) { return self.last_request(narrow("stage", stage)); })
      .def(
          "cancel",
          [](Attention& self, uintptr_t stream, const Handle& handle) { self.cancel(stream_at(stream), handle); },
          WithoutGil());
}

void bind_gpu_ffn(nb::module_& module) {
  using gpu::Batch;
  using gpu::Ffn;
  nb::class_<Batch>(module, "GpuBatch")
      .def_prop_ro("routed", &Batch::routed)
      .def_prop_ro("layer", &Batch::layer)
      .def("requests", [](const Batch& self) { return to_list(self.requests()); })
      .def("shapes", [](const Batch& self) { return describe(self.shapes()); })
      .def("tensors", [](const Batch& self) { return likes_of(self.tensors()); });

  bind_rank<Ffn>(module, "GpuFfn")
      .def(
          "__init__",
          [](Ffn* self, const Group& group, int64_t rank, const std::string& socket, double timeout,
             std::optional<int64_t> max_batch_rows, double linger, double sum_wait, const std::string& device,
             const std::string& memory) {
            const FfnOptions options = ffn_options(socket, timeout, max_batch_rows, linger, sum_wait);
            without_gil([&] { new (self) Ffn(group, narrow("the rank", rank), {device, memory}, options); });
          },
          "group"_a, "rank"_a, "socket"_a, "timeout"_a, "max_batch_rows"_a.none(), "linger"_a, "sum_wait"_a, "device"_a,
          "memory"_a)
      .def("shapes",
           [](const Ffn& self, const LockstepFields& fields) { return describe(self.shapes(Lockstep(fields).value)); })
      .def(
          "receive",
          [](Ffn& self, uintptr_t stream, const LockstepFields& fields, const Places& places) {
            return self.receive(stream_at(stream), Lockstep(fields).value, Destination(places).value);
          },
          WithoutGil())
      .def(
          "accept",
          [](Ffn& self, uintptr_t stream, std::optional<int64_t> stage, const Ranks& senders, const std::string& layout,
             int64_t align, bool column_major, Limit timeout) {
            const RankList ranks("a rank in senders", senders);
            return self.accept(stream_at(stream), {.stage = narrow("stage", stage),
                                                   .senders = ranks.span(),
                                                   .layout = parse_layout(layout),
                                                   .align = narrow("align", align),
                                                   .column_major_scales = column_major,
                                                   .timeout = limit(timeout)});
          },
          "stream"_a, "stage"_a.none(), "senders"_a.none(), "layout"_a, "align"_a, "column_major"_a, "timeout"_a.none(),
          WithoutGil())
      .def(
          "read",
          [](Ffn& self, uintptr_t stream, Batch& batch, const Places& places) {
            self.read(stream_at(stream), batch, Destination(places).value);
          },
          WithoutGil())
      .def("plan", [](Ffn& self, const std::shared_ptr<Batch>& batch,
                      const DlpackDevice& device) { return lend_plan(self.plan(*batch), batch, device); })
      .def("commit", [](Ffn& self, uintptr_t stream, Batch& batch) { self.commit(stream_at(stream), batch); })
      .def("put_back", &Ffn::put_back)
      .def(
          "respond_routed",
          [](Ffn& self, uintptr_t stream, Batch& batch, const Input& y) {
            self.respond(stream_at(stream), batch, unchecked_tensor(y));
          },
          WithoutGil())
      .def(
          "respond_dense",
          [](Ffn& self, uintptr_t stream, Batch& batch, const std::map<int, std::vector<Input>>& replies) {
            self.respond(stream_at(stream), batch, ByRank<RankTensors, Input>(replies).entries);
          },
          WithoutGil())
      .def("fail", [](Ffn& self, uintptr_t stream, Batch& batch,
                      const std::string& reason) { self.fail(stream_at(stream), batch, reason); })
      .def("reserve",
           [](Ffn& self, const std::shared_ptr<Batch>& batch, int64_t sender, const Likes& likes,
              const DlpackDevice& device) {
             return lend(self.reserve(*batch, narrow("the sender", sender), tensors_like(likes)), batch, device);
           })
      .def("pending", [](const Ffn& self) { return to_list(self.pending()); });
}

}  // namespace

void bind_gpu(nb::module_& module) {
  bind_gpu_attention(module);
  bind_gpu_ffn(module);
}

}  // namespace afdlink::python
