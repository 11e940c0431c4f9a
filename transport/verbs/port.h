// One port of an RDMA device.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>

#include "afdlink/base/error.h"
#include "afdlink/transport/verbs/choice.h"

namespace afdlink {

template <auto Destroy>
struct VerbsDeleter {
  void operator()(auto* object) const { Destroy(object); }
};
template <typename T, auto Destroy>
using VerbsHandle = std::unique_ptr<T, VerbsDeleter<Destroy>>;

// Returns what a verbs call created, or throws Unavailable.
template <typename T>
T* created(T* object, const char* what) {
  if (object == nullptr) throw Unavailable("cannot create {}: {}", what, errno_text());
  return object;
}

class Port {
 public:
  // Pollers add to these.
  struct alignas(128) Counters {
    std::atomic<uint64_t> bytes = 0;
    std::atomic<uint64_t> work_requests = 0;
    std::atomic<uint64_t> doorbells = 0;
    std::atomic<uint64_t> flushes = 0;
  };

  // `interface` and `gid_index` narrow the choice of GIDs.
  Port(const PortInfo& found, std::string interface, std::optional<int> gid_index);

  // Any thread may use these.
  const std::string& name() const { return name_; }
  uint8_t number() const { return number_; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* protection_domain() const { return protection_domain_.get(); }
  Counters& counters() const { return counters_; }

  // As of the last `refresh`. Its GIDs are the usable ones.
  const PortInfo& info() const { return info_; }
  const ibv_port_attr& attributes() const { return attributes_; }
  void refresh();
  // Takes the device's pending events, and returns their names.
  std::vector<std::string> take_events();

 private:
  mutable Counters counters_;
  const std::string name_;
  const uint8_t number_;
  const std::string interface_;
  const std::optional<int> gid_index_;
  VerbsHandle<ibv_context, ibv_close_device> context_;
  VerbsHandle<ibv_pd, ibv_dealloc_pd> protection_domain_;
  PortInfo info_;
  ibv_port_attr attributes_{};
};

// By rail.
using Ports = std::vector<std::unique_ptr<Port>>;

}  // namespace afdlink
