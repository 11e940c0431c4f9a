// The module of a back end: libafdlink_cuda.so under nvcc, and libafdlink_hip.so under clang.
#include <algorithm>
#include <cctype>
#include <set>

#include "afdlink/kernels/gpu/kernels.h"
#include "afdlink/kernels/gpu/sharing.h"

namespace afdlink::gpu {

// Two blocks fit a multiprocessor, which leaves each thread the registers for two segments and their sums.
template <Float Type, typename Arguments>
__global__ void __launch_bounds__(kThreads, 2) kernel(const EITHER(__grid_constant__, ) Arguments arguments) {
  run_kernel<Type>(arguments);
}

namespace {

using Selected = Runtime::Selected;

class Gpu final : public Device {
 public:
  Gpu(int index, Fail fail) : runtime_(index, fail), sharing_(runtime_) {
    runtime_.check(GPU(GetDeviceCount)(&devices_), "find a GPU and its driver");
    if (index >= devices_) fail("this process sees " + std::to_string(devices_) + " GPUs");
    const Selected selected(runtime_);
    // A kernel that is loaded at its first launch may wait for a running one, which may be waiting for it.
    load_kernels(static_cast<Launch*>(nullptr));
  }

  std::string pci_address() const override { return pci_address_of(runtime_.index()); }

  // GPUs that give the same list are in each other's.
  std::string domain() const override {
    std::set<std::string> reachable;
    for (int peer = 0; peer < devices_; ++peer) {
      int can = 1;
      if (peer != runtime_.index())
        runtime_.check(GPU(DeviceCanAccessPeer)(&can, runtime_.index(), peer), "query peer access");
      if (can != 0) reachable.insert(pci_address_of(peer));
    }
    std::string text = EITHER("cuda", "hip");
    for (const std::string& address : reachable) text += " " + address;
    return text;
  }

  Buffer allocate(uint64_t bytes) override {
    const Selected selected(runtime_);
    void* address = nullptr;
    runtime_.check(GPU(Malloc)(&address, bytes), "allocate " + std::to_string(bytes) + " bytes on the GPU");
    Buffer buffer = runtime_.own(static_cast<std::byte*>(address), [](std::byte* data) { return GPU(Free)(data); });
    const std::shared_ptr<void> stream = create_stream();
    runtime_.check(GPU(MemsetAsync)(address, 0, bytes, native(stream.get())), "clear device memory");
    runtime_.check(GPU(StreamSynchronize)(native(stream.get())), "clear device memory");
    return buffer;
  }

  Buffer pin(void* host, uint64_t bytes) override {
    const Selected selected(runtime_);
    runtime_.check(GPU(HostRegister)(host, bytes, GPU(HostRegisterMapped)),
                   "pin " + std::to_string(bytes) + " bytes for the GPU");
    const std::shared_ptr<void> registration = runtime_.own(host, [](void* data) { return GPU(HostUnregister)(data); });
    void* address = nullptr;
    runtime_.check(GPU(HostGetDevicePointer)(&address, host, 0), "map host memory on the GPU");
    return {registration, static_cast<std::byte*>(address)};
  }

  Shared allocate_shared(uint64_t bytes) override {
    const Selected selected(runtime_);
    return sharing_.allocate(bytes);
  }

  Buffer import_shared(int handle, uint64_t bytes) override {
    const Selected selected(runtime_);
    return sharing_.import(handle, bytes);
  }

  int export_dma_buf(const Buffer& shared, uint64_t bytes) override {
    const Selected selected(runtime_);
    return sharing_.export_dma_buf(shared.get(), bytes);
  }

  std::shared_ptr<void> create_stream() override {
    const Selected selected(runtime_);
    GPU(Stream_t) stream = nullptr;
    runtime_.check(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "create a stream");
    return runtime_.own(stream, GPU(StreamDestroy));
  }

  void launch(Stream stream, const Launch& launch) override {
    const Selected selected(runtime_);
    with_kernel(launch, [&]<Float Type, typename Arguments>(const Arguments& arguments) {
      void* pointer = const_cast<Arguments*>(&arguments);
      runtime_.check(GPU(LaunchKernel)(address_of<Type, Arguments>(), blocks_for(arguments), kThreads, &pointer, 0,
                                       native(stream)),
                     "launch a kernel");
    });
  }

  void copy(Stream stream, void* target, const void* source, uint64_t bytes) override {
    const Selected selected(runtime_);
    if (bytes != 0) runtime_.check(GPU(MemcpyAsync)(target, source, bytes, GPU(MemcpyDefault), native(stream)), "copy");
    runtime_.check(GPU(StreamSynchronize)(native(stream)), "wait for a stream");
  }

  bool is_idle(Stream stream) override {
    const Selected selected(runtime_);
    const auto result = GPU(StreamQuery)(native(stream));
    if (result == GPU(ErrorNotReady)) return (void)GPU(GetLastError)(), false;
    runtime_.check(result, "query a stream");
    return true;
  }

  bool is_capturing(Stream stream) override {
    if (stream == nullptr) return false;  // The default stream cannot be, and asking may break another's capture.
    GPU(StreamCaptureStatus) status{};
    runtime_.check(GPU(StreamIsCapturing)(native(stream), &status), "query a stream");
    return status != GPU(StreamCaptureStatusNone);
  }

  std::function<void(Stream)> capture(Stream stream, const std::function<void()>& record) override {
    const Selected selected(runtime_);
    runtime_.check(GPU(StreamBeginCapture)(native(stream), GPU(StreamCaptureModeGlobal)), "begin a capture");
    std::exception_ptr failure;
    try {
      record();
    } catch (...) {
      failure = std::current_exception();
    }
    GPU(Graph_t) captured = nullptr;
    runtime_.check(GPU(StreamEndCapture)(native(stream), &captured), "end a capture");
    const auto graph = runtime_.own(captured, GPU(GraphDestroy));
    if (failure) std::rethrow_exception(failure);
    GPU(GraphExec_t) instance = nullptr;
    runtime_.check(GPU(GraphInstantiateWithFlags)(&instance, captured, 0), "instantiate a graph");
    return [runtime = runtime_, executable = runtime_.own(instance, GPU(GraphExecDestroy))](Stream target) {
      const Selected own(runtime);
      runtime.check(GPU(GraphLaunch)(executable.get(), native(target)), "replay a graph");
    };
  }

  void synchronise() noexcept override {
    const Selected selected(runtime_);
    (void)GPU(DeviceSynchronize)();
  }

  void enter_background() override {
    runtime_.check(GPU(SetDevice)(runtime_.index()), "select the GPU");
    GPU(StreamCaptureMode) mode = GPU(StreamCaptureModeRelaxed);
    runtime_.check(GPU(ThreadExchangeStreamCaptureMode)(&mode), "set the capture mode");
  }

 private:
  static GPU(Stream_t) native(Stream stream) { return static_cast<GPU(Stream_t)>(stream); }

  template <Float Type, typename Arguments>
  static const void* address_of() {
    return reinterpret_cast<const void*>(&kernel<Type, Arguments>);
  }

  template <typename... Arguments>
  void load_kernels(std::variant<Arguments...>* /*all*/) {
    const auto load = [&](auto arguments) {
      for (const Float type : {Float::kBfloat16, Float::kFloat16, Float::kFloat32}) {
        arguments.rank.layout.dtype = type;
        with_kernel(arguments, [&]<Float Type, typename Own>(const Own&) {
          GPU(FuncAttributes) attributes{};
          runtime_.check(GPU(FuncGetAttributes)(&attributes, address_of<Type, Own>()), "load the kernels on this GPU");
        });
      }
    };
    (load(Arguments{}), ...);
  }

  std::string pci_address_of(int device) const {
    std::array<char, 32> text{};
    runtime_.check(GPU(DeviceGetPCIBusId)(text.data(), text.size(), device), "read a GPU's PCI address");
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    return text.data();
  }

  Runtime runtime_;
  Sharing sharing_;
  int devices_ = 0;
};

}  // namespace
}  // namespace afdlink::gpu

afdlink::gpu::Device* afdlink_open_device_1(int index, afdlink::gpu::Fail fail) {
  return new afdlink::gpu::Gpu(index, fail);
}
