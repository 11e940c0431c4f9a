#include "afdlink/daemon/cli/workbench.h"

#include <numeric>

#include "afdlink/client/gpu/module.h"

namespace afdlink::workload {

Workbench::Workbench(const std::string& device)
    : device_(gpu::open_device(device)), stream_(device_->create_stream()) {}

MutableTensor Workbench::zeros(Dtype dtype, const Shape& shape) {
  const uint64_t bytes = byte_size(dtype, shape).value_or(0);
  return {bytes == 0 ? nullptr : buffers_.emplace_back(device_->allocate(bytes)).get(), dtype, shape};
}

MutableTensor Workbench::upload(const Tensor& host) {
  const MutableTensor tensor = zeros(host.dtype, host.shape);
  overwrite(tensor, host);
  return tensor;
}

void Workbench::overwrite(const MutableTensor& target, const Tensor& host) const {
  device_->copy(stream(), target.data, host.data, byte_size(host.dtype, host.shape).value_or(0));
}

gpu::Destination Workbench::destination(const gpu::Ffn& ffn, const RowShapes& shapes) {
  RowTensors rows = shapes.tensors();
  for (const auto& [name, member] : RowTensors::kFields) {
    if (std::optional<MutableTensor>& tensor = rows.*member) tensor = zeros(tensor->dtype, tensor->shape);
  }
  return {.rows = rows, .index = zeros(kInt64, {ffn.index_size()})};
}

int64_t Workbench::run_experts(const gpu::Ffn& ffn, int rank, const gpu::Destination& destination,
                               const MutableTensor& y) {
  const std::span<const int> experts = ffn.group().moe.value().placement[rank];
  const std::vector<int64_t> index = download<int64_t>(destination.index);
  const auto offsets = std::span(index).first(experts.size());
  const auto counts = std::span(index).subspan(experts.size(), experts.size());
  const int64_t rows = experts.empty() ? 0 : offsets.back() + counts.back();
  const auto tokens = download(first_rows(destination.rows->tokens.value(), rows));
  const auto scales =
      destination.rows->scales ? download(first_rows(*destination.rows->scales, rows)) : std::vector<std::byte>();
  const ExpertRows batch{static_cast<int>(index.back()), rows, experts, offsets, counts, tokens.data(), scales.data()};
  overwrite(y, workload::run_experts(ffn.group(), batch, outputs_));
  return std::reduce(counts.begin(), counts.end());
}

void serve_on_gpu(const Group& group, int rank, const gpu::DeviceOptions& device, const std::string& socket,
                  const std::function<void(int64_t, Nanos)>& report) {
  Workbench bench(device.device);
  gpu::Ffn ffn(group, rank, device, {{.socket = socket}});
  const gpu::Destination destination = bench.destination(ffn, ffn.shapes({}));
  const MutableTensor y = bench.zeros(dtype_of(group.dtype), ffn.shapes({}).outputs());
  while (true) {
    gpu::Batch batch = ffn.accept(bench.stream());
    ffn.read(bench.stream(), batch, destination);
    bench.finish();
    const Nanos start = now();
    const int64_t rows = bench.run_experts(ffn, rank, destination, y);
    report(rows, now() - start);
    ffn.respond(bench.stream(), batch, first_rows(y, batch.rows()));
  }
}

}  // namespace afdlink::workload
