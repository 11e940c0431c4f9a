// Device memory that is shared by descriptor, through the virtual memory API.
#pragma once

#include "afdlink/kernels/gpu/runtime.h"

#if defined(__HIP__)
#define DRIVER(name) hip##name
#define EITHER(cuda, hip) hip
#else
#include <cuda.h>
// Looked up through the runtime, so that the module loads where there is no driver, and can say so.
#define DRIVER(name) entry<decltype(cu##name)>("cu" #name)
#define EITHER(cuda, hip) cuda
#endif

namespace afdlink::gpu {

#if defined(__HIP__) && HIP_VERSION < 70100000

// Older ones export no dma-buf and have no uncached allocation, which a GPU needs to see what others write.
class Sharing {
 public:
  explicit Sharing(const Runtime& runtime) : runtime_(runtime) {}
  Device::Shared allocate(uint64_t /*bytes*/) const { return refuse(), Device::Shared(); }
  Device::Buffer import(int /*handle*/, uint64_t /*bytes*/) const { return refuse(), nullptr; }
  int export_dma_buf(std::byte* /*address*/, uint64_t /*bytes*/) const { return refuse(), -1; }

 private:
  void refuse() const { runtime_.fail("blocks in device memory need afdlink to be built with ROCm 7.1 or later"); }

  Runtime runtime_;
};

#else

class Sharing {
 public:
  explicit Sharing(const Runtime& runtime) : runtime_(runtime) {}

  Device::Shared allocate(uint64_t bytes) const {
    EITHER(CUmemAllocationProp, hipMemAllocationProp) properties{};
    properties.type = EITHER(CU_MEM_ALLOCATION_TYPE_PINNED, hipMemAllocationTypeUncached);
    properties.requestedHandleTypes = kDescriptor;
    properties.location = location();
#if !defined(__HIP__)
    int capable = 0;
    check(DRIVER(DeviceGetAttribute)(&capable, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                                     runtime_.index()),
          "query the GPU");
    properties.allocFlags.gpuDirectRDMACapable = capable;
#endif
    Allocation allocation{};
    check(DRIVER(MemCreate)(&allocation, bytes, &properties, 0),
          "allocate " + std::to_string(bytes) + " bytes on the GPU");
    Device::Shared shared{map(allocation, bytes)};
    check(DRIVER(MemExportToShareableHandle)(&shared.handle, allocation, kDescriptor, 0), "share device memory");
    return shared;
  }

  Device::Buffer import(int handle, uint64_t bytes) const {
    Allocation allocation{};
    check(DRIVER(MemImportFromShareableHandle)(&allocation, reinterpret_cast<void*>(intptr_t{handle}), kDescriptor),
          "import a peer's device memory");
    return map(allocation, bytes);
  }

  int export_dma_buf(std::byte* address, uint64_t bytes) const {
    int dma_buf = -1;
    check(DRIVER(MemGetHandleForAddressRange)(
              &dma_buf, reinterpret_cast<Address>(address), bytes,
              EITHER(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, hipMemRangeHandleTypeDmaBufFd), 0),
          "export a dma-buf");
    return dma_buf;
  }

 private:
  using Allocation = EITHER(CUmemGenericAllocationHandle, hipMemGenericAllocationHandle_t);
  using Address = EITHER(CUdeviceptr, void*);
  static constexpr auto kDescriptor =
      EITHER(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, hipMemHandleTypePosixFileDescriptor);

  EITHER(CUmemLocation, hipMemLocation) location() const {
    return {EITHER(CU_MEM_LOCATION_TYPE_DEVICE, hipMemLocationTypeDevice), runtime_.index()};
  }

  // The result owns the allocation.
  Device::Buffer map(Allocation allocation, uint64_t bytes) const {
    const auto held = runtime_.own(static_cast<void*>(nullptr),
                                   [allocation, release = DRIVER(MemRelease)](void*) { return release(allocation); });
    Address address{};
    check(DRIVER(MemAddressReserve)(&address, bytes, kShareGranularity, Address{}, 0), "reserve device addresses");
    Device::Buffer buffer =
        runtime_.own(reinterpret_cast<std::byte*>(address),
                     [held, address, bytes, unmap = DRIVER(MemUnmap), free = DRIVER(MemAddressFree)](std::byte*) {
                       (void)unmap(address, bytes);
                       return free(address, bytes);
                     });
    check(DRIVER(MemMap)(address, bytes, 0, allocation, 0), "map device memory");
    const EITHER(CUmemAccessDesc, hipMemAccessDesc)
        access{location(), EITHER(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, hipMemAccessFlagsProtReadWrite)};
    check(DRIVER(MemSetAccess)(address, bytes, &access, 1), "give the GPU access to device memory");
    return buffer;
  }

#if defined(__HIP__)
  void check(hipError_t result, const std::string& action) const { runtime_.check(result, action); }
#else
  template <typename Function>
  Function* entry(const char* name) const {
    void* function = nullptr;
    runtime_.check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "reach the driver");
    if (function == nullptr) runtime_.fail(std::string("the driver lacks ") + name);
    return reinterpret_cast<Function*>(function);
  }

  void check(CUresult result, const std::string& action) const {
    if (result == CUDA_SUCCESS) return;
    const char* text = nullptr;
    DRIVER(GetErrorString)(result, &text);
    runtime_.fail("cannot " + action + ": " + (text != nullptr ? text : "unknown error"));
  }
#endif

  Runtime runtime_;
};

#endif

}  // namespace afdlink::gpu
