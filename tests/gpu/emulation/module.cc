// A back end that runs the GPU kernels on the CPU: libafdlink_emulated32.so and libafdlink_emulated64.so.
//
// It keeps the habits of a driver that matter to the client. A stream is a thread, except that the default stream runs
// in the caller. Pinned memory has another address on the device, which faults once it is released. Mapping or
// releasing shared memory waits for the running kernels. GPUs 0 and 1 are one domain, and 2 and 3 another; the odd ones
// export no dma-buf. The others give a memfd for one, which every transport can reach.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "afdlink/kernels/gpu/device.h"
#include "afdlink/kernels/gpu/kernels.h"

namespace afdlink::gpu {
namespace {

using Work = std::function<void()>;

// All the work of this process that has been launched and has not finished.
class Unfinished {
 public:
  uint64_t add() {
    const std::lock_guard lock(mutex_);
    return *numbers_.insert(++last_).first;
  }

  void remove(uint64_t number) {
    const std::lock_guard lock(mutex_);
    numbers_.erase(number);
    changed_.notify_all();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this, last = last_] { return numbers_.empty() || *numbers_.begin() > last; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<uint64_t> numbers_;
  uint64_t last_ = 0;
};

Unfinished& unfinished() {
  static auto* const all = new Unfinished;  // Ranks may outlive this module's statics.
  return *all;
}

class Queue {
 public:
  ~Queue() { push(nullptr); }

  void push(Work work) {
    if (recording) return recording->push_back(std::move(work));
    const std::lock_guard lock(mutex_);
    work_.emplace_back(std::move(work), unfinished().add());
    changed_.notify_all();
  }

  bool is_idle() {
    const std::lock_guard lock(mutex_);
    return work_.empty();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return work_.empty(); });
  }

  std::optional<std::vector<Work>> recording;

 private:
  void run() {
    std::unique_lock lock(mutex_);
    for (bool more = true; more;) {
      changed_.wait(lock, [this] { return !work_.empty(); });
      const auto& [work, number] = work_.front();
      lock.unlock();
      more = work != nullptr;
      if (more) work();
      unfinished().remove(number);
      lock.lock();
      work_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<Work, uint64_t>> work_;
  std::jthread thread_{[this] { run(); }};
};

void enqueue(Stream stream, Work work) {
  if (stream != nullptr) return static_cast<Queue*>(stream)->push(std::move(work));
  const uint64_t number = unfinished().add();
  work();
  unfinished().remove(number);
}

class Emulated final : public Device {
 public:
  Emulated(int index, Fail fail) : index_(index), fail_(fail) {
    if (index >= 4) fail("this process sees 4 GPUs");
  }

  std::string pci_address() const override { return ""; }
  std::string domain() const override { return "emulated " + std::to_string(index_ / 2); }

  // From the heap and of the exact size, so that AddressSanitizer sees an overrun.
  Buffer allocate(uint64_t bytes) override {
    return {new std::byte[bytes](), [](const std::byte* data) {
              unfinished().wait();
              delete[] data;
            }};
  }

  Buffer pin(void* host, uint64_t bytes) override {
    if (::madvise(host, bytes, MADV_POPULATE_WRITE) != 0) fail_("cannot pin memory that is not writable");
    return own(::mremap(host, 0, bytes, MREMAP_MAYMOVE), bytes);
  }

  Shared allocate_shared(uint64_t bytes) override {
    const int handle = ::memfd_create("emulated-device", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (::ftruncate(handle, static_cast<off_t>(bytes)) != 0 || ::fcntl(handle, F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
      fail_("cannot allocate shared memory");
    }
    const Buffer mapped = import_shared(handle, bytes);
    return {Buffer(mapped.get(), Exportable{mapped, ::fcntl(handle, F_DUPFD_CLOEXEC, 0)}), handle};
  }

  Buffer import_shared(int handle, uint64_t bytes) override {
    if (::lseek(handle, 0, SEEK_END) != static_cast<off_t>(bytes) || bytes % kShareGranularity != 0) {
      fail_("an allocation is mapped whole");
    }
    unfinished().wait();
    return own(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, handle, 0), bytes);
  }

  int export_dma_buf(const Buffer& shared, uint64_t /*bytes*/) override {
    if (index_ % 2 != 0) fail_("cannot export a dma-buf: this GPU has none");
    return ::fcntl(std::get_deleter<Exportable>(shared)->handle, F_DUPFD_CLOEXEC, 0);
  }

  std::shared_ptr<void> create_stream() override { return std::make_shared<Queue>(); }

  void launch(Stream stream, const Launch& launch) override {
    with_kernel(launch, [&]<Float Type>(const auto& arguments) {
      enqueue(stream, [arguments] {
        emulation::run_grid(blocks_for(arguments), kThreads, kWarp, [&] { run_kernel<Type>(arguments); });
      });
    });
  }

  void copy(Stream stream, void* target, const void* source, uint64_t bytes) override {
    if (is_capturing(stream)) fail_("a capture cannot wait");
    if (bytes != 0) enqueue(stream, [=] { std::memcpy(target, source, bytes); });
    if (stream != nullptr) static_cast<Queue*>(stream)->wait();
  }

  bool is_idle(Stream stream) override {
    if (is_capturing(stream)) fail_("a capture cannot be queried");
    return stream == nullptr || static_cast<Queue*>(stream)->is_idle();
  }

  bool is_capturing(Stream stream) override { return stream != nullptr && static_cast<Queue*>(stream)->recording; }

  std::function<void(Stream)> capture(Stream stream, const std::function<void()>& record) override {
    auto& recording = static_cast<Queue*>(stream)->recording;
    const std::shared_ptr<void> end(nullptr, [&](void*) { recording.reset(); });
    recording.emplace();
    record();
    return [graph = *recording](Stream target) {
      for (const Work& work : graph) enqueue(target, work);
    };
  }

  void synchronise() noexcept override { unfinished().wait(); }
  void enter_background() override {}

 private:
  struct Exportable {
    void operator()(std::byte* /*data*/) {
      mapped.reset();
      ::close(handle);
    }

    Buffer mapped;
    int handle;
  };

  Buffer own(void* mapping, uint64_t bytes) const {
    if (mapping == MAP_FAILED) fail_("cannot map memory");
    return {static_cast<std::byte*>(mapping), [bytes](std::byte* data) {
              unfinished().wait();
              ::munmap(data, bytes);
            }};
  }

  int index_;
  Fail fail_;
};

}  // namespace
}  // namespace afdlink::gpu

afdlink::gpu::Device* afdlink_open_device_1(int index, afdlink::gpu::Fail fail) {
  return new afdlink::gpu::Emulated(index, fail);
}
