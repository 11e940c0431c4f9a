// Which ports and GIDs to use, and which of a peer's each one talks to. Pure functions of what the devices report.
#pragma once

#include <array>

#include "afdlink/transport/transport.h"

namespace afdlink {

struct Gid {
  enum class Type : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

  int index = 0;
  Type type = Type::kRoceV2;
  std::array<uint8_t, 16> bytes{};
  int subnet_bits = 64;  // Of all 128, so an IPv4 /24 has 120.
  std::string interface;

  bool is_ipv4() const;
  bool is_link_local() const;
  std::string text() const;
};

struct PortInfo {
  std::string device;
  int number = 1;
  std::string unopened;  // Why the device could not be opened, in which case the rest is not known.
  bool active = false;
  bool infiniband = false;
  double gbit_per_s = 0;
  int mtu = 0;  // In bytes.
  int largest_mtu = 0;
  int bonded_ports = 1;
  bool dma_buf = false;  // Only find_rdma_ports tries it.
  std::string pci;
  std::vector<std::string> interfaces;
  std::vector<Gid> gids;  // The entries that are in use.

  std::string name() const;  // DEVICE:PORT
};

inline constexpr size_t kMaxGids = 8;  // That a port offers to a peer.

// The ports that DEVICE, DEVICE:PORT or an interface's name stands for, in that order; with no names, all that can be
// opened. An interface's name leaves a RoCE port only that interface's GIDs. Throws if a name matches nothing.
struct PortChoice {
  size_t port = 0;
  std::string interface;
};
std::vector<PortChoice> choose_ports(std::span<const PortInfo> ports, std::span<const std::string> names);

// Best first: RoCE v2 with IPv4, then IPv6, then link-local. `interface` and `index` narrow the choice.
std::vector<Gid> usable_gids(const PortInfo& port, const std::string& interface = "", std::optional<int> index = {});

// For each port, whose `gids` are its usable ones, why it should carry nothing at present; empty if it should. Unless
// they were named, slower ports stand by: they are a node's storage or management network, and would hold stripes up.
std::vector<std::string> port_troubles(std::span<const PortInfo> ports, bool named);

// Indices of a rail and of one of its usable GIDs, at each end.
struct RailPair {
  std::array<int, 2> rail;
  std::array<int, 2> gid;

  bool operator==(const RailPair&) const = default;
};
// Pairs two nodes' rails one to one: on a shared subnet if there is one, and otherwise in order.
std::vector<RailPair> pair_rails(std::span<const std::vector<Gid>> first, std::span<const std::vector<Gid>> second);

}  // namespace afdlink
