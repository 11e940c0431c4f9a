// Where a machine's cores and PCI devices are, from hwloc.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

struct hwloc_bitmap_s;
struct hwloc_topology;

namespace afdlink {

// Where some memory is, or whoever uses it. With neither field, it could be anywhere.
struct Locality {
  std::string pci;        // A GPU's address, such as 0000:3b:00.0.
  std::vector<int> cpus;  // Or else those that a process runs on.
};

class Topology {
 public:
  enum class Detail : uint8_t { kCores, kDevices };

  // This machine's, including what lies outside the cpuset. Or one that `lstopo --of xml` has described.
  explicit Topology(Detail detail, const std::string& xml = "");

  hwloc_topology* get() const { return topology_.get(); }

  // A mask of those `devices` (PCI addresses, 32 at most) that share the closest switch, root complex or package with a
  // GPU, or that hang off one of the CPUs. All of them if that tells none apart.
  uint32_t nearest(std::span<const std::string> devices, const Locality& to) const;
  bool share_a_switch(const std::string& device, const std::string& other) const;
  std::string cpus_near(const std::string& device) const;  // Empty if it is unknown.
  std::vector<std::string> gpus() const;                   // NVIDIA's and AMD's.

 private:
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> topology_;
};

std::vector<int> cpus_in(const hwloc_bitmap_s* set);

}  // namespace afdlink
