// One port of an RDMA device, and memory registered with it.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>

#include "afdlink/base/memory.h"
#include "afdlink/transport/transport.h"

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
  // See TransportOptions::interface.
  explicit Port(const std::string& interface);

  ibv_context* context() const { return context_.get(); }
  ibv_pd* protection_domain() const { return protection_domain_.get(); }
  uint8_t number() const { return number_; }
  const ibv_port_attr& attributes() const { return attributes_; }
  const ibv_gid_entry& gid() const { return gid_; }
  bool is_ethernet() const { return attributes_.link_layer == IBV_LINK_LAYER_ETHERNET; }
  std::string device_name() const { return ibv_get_device_name(context_->device); }
  std::string description() const;

 private:
  bool try_port(uint8_t number, const std::string& interface);

  VerbsHandle<ibv_context, ibv_close_device> context_;
  VerbsHandle<ibv_pd, ibv_dealloc_pd> protection_domain_;
  uint8_t number_ = 0;
  ibv_port_attr attributes_{};
  ibv_gid_entry gid_{};
};

class VerbsRegion final : public Region {
 public:
  VerbsRegion(const Port& port, Mapping mapping, Use use);

  RegionKey key() const override { return {address(), registration_->rkey}; }
  uint32_t local_key() const { return registration_->lkey; }
  uint64_t address() const { return reinterpret_cast<uintptr_t>(mapping_.data()); }
  std::byte* data() const { return mapping_.data(); }

 private:
  Mapping mapping_;
  VerbsHandle<ibv_mr, ibv_dereg_mr> registration_;
};

}  // namespace afdlink
