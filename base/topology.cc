#include "afdlink/base/topology.h"

#include <hwloc.h>

#include <algorithm>

#include "afdlink/base/bits.h"
#include "afdlink/base/cpu_claim.h"

namespace afdlink {
namespace {

bool lies_under(hwloc_obj_t object, hwloc_obj_t ancestor) {
  while (object != nullptr && object != ancestor) object = object->parent;
  return object != nullptr;
}

hwloc_obj_t find_device(hwloc_topology_t topology, const std::string& address) {
  return address.empty() ? nullptr : hwloc_get_pcidev_by_busidstring(topology, address.c_str());
}

}  // namespace

Topology::Topology(Detail detail, const std::string& xml) : topology_(nullptr, hwloc_topology_destroy) {
  hwloc_topology_t raw = nullptr;
  checked(hwloc_topology_init(&raw), "start hwloc");
  topology_.reset(raw);
  // hwloc's GPU back ends would load a GPU runtime. Its pci plugin only adds names to what it finds in sysfs, and leaks
  // the list of them.
  for (const char* component : {"cuda", "nvml", "rsmi", "levelzero", "opencl", "gl", "pci"}) {
    hwloc_topology_set_components(raw, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  // Processes in different cpusets must agree on each core's id, so look at the whole machine.
  hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  if (detail == Detail::kDevices) {
    hwloc_topology_set_type_filter(raw, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(raw, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
  }
  if (!xml.empty()) checked(hwloc_topology_set_xmlbuffer(raw, xml.c_str(), std::ssize(xml) + 1), "parse a topology");
  checked(hwloc_topology_load(raw), "read the machine's topology");
}

uint32_t Topology::nearest(std::span<const std::string> devices, const Locality& to) const {
  const auto those = [&](const auto& is_near) {
    uint32_t mask = 0;
    for (int i = 0; i < std::ssize(devices); ++i) {
      if (hwloc_obj_t device = find_device(get(), devices[i]); device != nullptr && is_near(device)) mask |= bit(i);
    }
    return mask;
  };
  uint32_t mask = 0;
  for (hwloc_obj_t above = find_device(get(), to.pci); above != nullptr && mask == 0; above = above->parent) {
    mask = those([&](hwloc_obj_t device) { return lies_under(device, above); });
  }
  if (mask == 0) {
    mask = those([&](hwloc_obj_t device) {
      hwloc_const_cpuset_t local = hwloc_get_non_io_ancestor_obj(get(), device)->cpuset;
      return std::ranges::any_of(to.cpus, [&](int cpu) { return hwloc_bitmap_isset(local, cpu) != 0; });
    });
  }
  return mask != 0 ? mask : low_bits(static_cast<int>(devices.size()));
}

bool Topology::share_a_switch(const std::string& device, const std::string& other) const {
  hwloc_obj_t far = find_device(get(), other);
  for (hwloc_obj_t above = find_device(get(), device); above != nullptr; above = above->parent) {
    if (!lies_under(far, above)) continue;
    return above->type == HWLOC_OBJ_BRIDGE && above->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI;
  }
  return false;
}

std::string Topology::cpus_near(const std::string& device) const {
  hwloc_obj_t found = find_device(get(), device);
  if (found == nullptr) return {};
  hwloc_const_cpuset_t set = hwloc_get_non_io_ancestor_obj(get(), found)->cpuset;
  return format_cpu_list(cpus_in(set));
}

std::vector<std::string> Topology::gpus() const {
  constexpr int kNvidia = 0x10de, kAmd = 0x1002;
  constexpr int kDisplay = 0x03, kAccelerator = 0x12;
  std::vector<std::string> found;
  for (hwloc_obj_t device = nullptr; (device = hwloc_get_next_pcidev(get(), device)) != nullptr;) {
    const auto& pci = device->attr->pcidev;
    const int kind = pci.class_id >> 8;
    if ((pci.vendor_id == kNvidia || pci.vendor_id == kAmd) && (kind == kDisplay || kind == kAccelerator)) {
      found.push_back(fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func));
    }
  }
  return found;
}

std::vector<int> cpus_in(const hwloc_bitmap_s* set) {
  std::vector<int> cpus;
  for (int cpu = hwloc_bitmap_first(set); cpu >= 0; cpu = hwloc_bitmap_next(set, cpu)) cpus.push_back(cpu);
  return cpus;
}

}  // namespace afdlink
