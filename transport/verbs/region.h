// Memory that is registered with every rail, and that this process has no mapping of.
#pragma once

#include "afdlink/transport/verbs/port.h"

namespace afdlink {

using Registration = VerbsHandle<ibv_mr, ibv_dereg_mr>;

// Throws Unavailable, with the memlock limit if that is in the way.
Registration register_memory(const Port& port, void* data, uint64_t bytes, unsigned access);

class VerbsRegion final : public Region {
 public:
  enum class Kind : uint8_t { kHost, kFlushedHost, kDevice };
  struct Key {
    uint64_t address = 0;
    uint64_t near = 0;                         // A RailMask.
    std::array<uint32_t, kMaxRails> remote{};  // By rail.
  };

  VerbsRegion(const Ports& ports, int fd, uint64_t bytes, Use use, Kind kind, RailMask near);

  RegionKey key() const override;
  uint64_t address() const { return key_.address; }
  RailMask near() const { return key_.near; }
  uint32_t local_key(int rail) const { return registrations_[rail]->lkey; }
  uint32_t remote_key(int rail) const { return key_.remote[rail]; }
  // A completion does not prove that a GPU can see what was written. A read through the same NIC does.
  bool needs_flush() const { return needs_flush_; }

 private:
  const bool needs_flush_;
  Key key_;
  std::vector<Registration> registrations_;
};

}  // namespace afdlink
