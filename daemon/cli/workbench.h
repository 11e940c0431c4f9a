// The workload on a GPU: a stream, and tensors that go there and back. The built-in experts still run on the host, so
// that their bits are the reference's.
#pragma once

#include "afdlink/daemon/cli/workload.h"
#include "afdlink/kernels/gpu/device.h"

namespace afdlink::workload {

class Workbench {
 public:
  explicit Workbench(const std::string& device);

  gpu::Device& device() const { return *device_; }
  gpu::Stream stream() const { return stream_.get(); }
  void finish() const { device_->copy(stream(), nullptr, nullptr, 0); }

  // Tensors live as long as this does, since freeing one would wait for kernels that may be waiting themselves.
  MutableTensor zeros(Dtype dtype, const Shape& shape);
  MutableTensor upload(const Tensor& host);
  // These two wait for the stream.
  void overwrite(const MutableTensor& target, const Tensor& host) const;
  template <typename T = std::byte>
  std::vector<T> download(const Tensor& tensor) const {
    std::vector<T> values(byte_size(tensor.dtype, tensor.shape).value_or(0) / sizeof(T));
    device_->copy(stream(), values.data(), tensor.data, values.size() * sizeof(T));
    return values;
  }

  gpu::Destination destination(const gpu::Ffn& ffn, const RowShapes& shapes);
  // Runs the built-in experts on what `destination` holds, and puts their outputs in the first rows of `y`. Returns
  // how many rows that was, without padding.
  int64_t run_experts(const gpu::Ffn& ffn, int rank, const gpu::Destination& destination, const MutableTensor& y);

 private:
  std::unique_ptr<gpu::Device> device_;
  std::vector<gpu::Device::Buffer> buffers_;
  std::shared_ptr<void> stream_;
  std::vector<std::byte> outputs_;
};

// Serves until the process is ended, and reports each batch's rows and the time that its experts took.
[[noreturn]] void serve_on_gpu(const Group& group, int rank, const gpu::DeviceOptions& device,
                               const std::string& socket, const std::function<void(int64_t rows, Nanos time)>& report);

inline MutableTensor first_rows(const MutableTensor& tensor, int64_t rows) {
  return {tensor.data, tensor.dtype, {rows, tensor.shape[1]}};
}

}  // namespace afdlink::workload
