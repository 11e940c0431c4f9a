#include "afdlink/transport/verbs/choice.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "afdlink/base/bits.h"
#include "afdlink/base/error.h"

namespace afdlink {
namespace {

bool same_subnet(const Gid& a, const Gid& b) {
  for (int index = 0; index < std::min({a.subnet_bits, b.subnet_bits, 128}); ++index) {
    if (((a.bytes[index / 8] ^ b.bytes[index / 8]) & (0x80 >> index % 8)) != 0) return false;
  }
  return true;
}

// How likely the two are to reach each other. Zero is not at all.
constexpr int kSameSubnet = 3;
int affinity(const Gid& a, const Gid& b) {
  if (a.type != b.type) return 0;
  if (a.type == Gid::Type::kInfiniBand) return same_subnet(a, b) ? kSameSubnet : 0;
  if (a.is_ipv4() != b.is_ipv4() || a.is_link_local() != b.is_link_local()) return 0;
  if (a.is_link_local()) return 1;
  return same_subnet(a, b) ? kSameSubnet : 2;
}

std::optional<std::array<int, 2>> gids_with(int wanted, const std::vector<Gid>& first, const std::vector<Gid>& second) {
  for (int a = 0; a < std::ssize(first); ++a) {
    for (int b = 0; b < std::ssize(second); ++b) {
      if (affinity(first[a], second[b]) == wanted) return std::array{a, b};
    }
  }
  return std::nullopt;
}

std::string list_of(std::span<const PortInfo> ports) {
  std::vector<std::string> parts;
  for (const PortInfo& port : ports) {
    const std::string note =
        port.unopened.empty() ? fmt::format("{}", fmt::join(port.interfaces, ", ")) : port.unopened;
    parts.push_back(note.empty() ? port.name() : fmt::format("{} ({})", port.name(), note));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

bool Gid::is_ipv4() const {
  const auto address = std::bit_cast<in6_addr>(bytes);
  return IN6_IS_ADDR_V4MAPPED(&address);
}

bool Gid::is_link_local() const {
  const auto address = std::bit_cast<in6_addr>(bytes);
  return is_ipv4() ? bytes[12] == 169 && bytes[13] == 254 : IN6_IS_ADDR_LINKLOCAL(&address);
}

std::string Gid::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(is_ipv4() ? AF_INET : AF_INET6, &bytes[is_ipv4() ? 12 : 0], text.data(), text.size());
}

std::string PortInfo::name() const { return fmt::format("{}:{}", device, number); }

std::vector<PortChoice> choose_ports(std::span<const PortInfo> ports, std::span<const std::string> names) {
  std::vector<PortChoice> chosen;
  const auto add_matches = [&](const std::string& name) {
    bool matched = false;
    for (size_t i = 0; i < ports.size(); ++i) {
      const bool whole = name.empty() || name == ports[i].device || name == ports[i].name();
      if (!ports[i].unopened.empty() || (!whole && std::ranges::count(ports[i].interfaces, name) == 0)) continue;
      matched = true;
      if (std::ranges::count(chosen, i, &PortChoice::port) != 0) continue;
      chosen.push_back({i, whole || ports[i].infiniband ? "" : name});
    }
    if (matched) return;
    throw Unavailable("no RDMA port{} can be opened; the ports are {}", name.empty() ? "" : " named '" + name + "'",
                      list_of(ports));
  };
  std::ranges::for_each(names, add_matches);
  if (names.empty()) add_matches("");
  if (chosen.size() > kMaxRails) {
    throw Unavailable("there are {} RDMA ports, and a server takes {}; choose with --interface", chosen.size(),
                      kMaxRails);
  }
  return chosen;
}

std::vector<Gid> usable_gids(const PortInfo& port, const std::string& interface, std::optional<int> index) {
  std::vector<Gid> usable;
  std::ranges::copy_if(port.gids, std::back_inserter(usable), [&](const Gid& gid) {
    return index ? gid.index == *index
                 : gid.type != Gid::Type::kRoceV1 && (interface.empty() || gid.interface == interface);
  });
  std::ranges::stable_sort(usable, {}, [](const Gid& gid) { return std::pair(gid.is_link_local(), !gid.is_ipv4()); });
  usable.resize(std::min(usable.size(), kMaxGids));
  return usable;
}

std::vector<std::string> port_troubles(std::span<const PortInfo> ports, bool named) {
  // A port with no address of its own has not been set up, however fast it is.
  const auto standing = [](const PortInfo& port) {
    const bool works = port.active && !port.gids.empty();
    return std::tuple(works, works && (port.infiniband || !port.gids[0].is_link_local()), port.gbit_per_s);
  };
  std::vector<std::string> troubles;
  for (const PortInfo& port : ports) {
    const PortInfo& best = *std::ranges::max_element(ports, {}, standing);
    std::string& trouble = troubles.emplace_back();
    if (!port.active) {
      trouble = "is down";
    } else if (port.gids.empty()) {
      trouble = "has no usable GID";
    } else if (!named && standing(port) < standing(best)) {
      trouble = std::get<1>(standing(port)) ? "is slower than " + best.name() : "has only a link-local address";
    }
  }
  return troubles;
}

std::vector<RailPair> pair_rails(std::span<const std::vector<Gid>> first, std::span<const std::vector<Gid>> second) {
  std::vector<RailPair> pairs;
  std::array<uint64_t, 2> taken{};
  const auto try_pair = [&](int wanted, int a, int b) {
    if (b >= std::ssize(second) || (taken[0] & bit(a)) != 0 || (taken[1] & bit(b)) != 0) return;
    if (const auto gids = gids_with(wanted, first[a], second[b])) {
      pairs.push_back({{a, b}, *gids});
      taken = {taken[0] | bit(a), taken[1] | bit(b)};
    }
  };
  for (int wanted = kSameSubnet; wanted > 0; --wanted) {
    for (int a = 0; a < std::ssize(first); ++a) try_pair(wanted, a, a);
    for (int a = 0; a < std::ssize(first); ++a) {
      for (int b = 0; b < std::ssize(second); ++b) try_pair(wanted, a, b);
    }
  }
  std::ranges::sort(pairs, {}, &RailPair::rail);
  return pairs;
}

}  // namespace afdlink
