// Which GIDs, ports and rails are chosen, on tables and topologies that no test machine has.
#include <arpa/inet.h>

#include "afdlink/base/error.h"
#include "afdlink/daemon/server/route.h"
#include "afdlink/transport/verbs/choice.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Type = Gid::Type;
using Table = std::vector<Gid>;

Gid gid(int index, const std::string& address, Type type = Type::kRoceV2, const std::string& interface = "eth0") {
  const bool ipv4 = address.find(':') == std::string::npos;
  Gid made{index, type, {}, ipv4 ? 120 : 64, interface};
  EXPECT_EQ(::inet_pton(AF_INET6, ((ipv4 ? "::ffff:" : "") + address).c_str(), made.bytes.data()), 1);
  return made;
}

std::vector<int> usable(const Table& table, const std::string& interface = "", std::optional<int> index = {}) {
  std::vector<int> indices;
  for (const Gid& one : usable_gids({.gids = table}, interface, index)) indices.push_back(one.index);
  return indices;
}

std::vector<RailPair> pairs(const std::vector<Table>& first, const std::vector<Table>& second) {
  return pair_rails(first, second);
}

TEST(Gids, TableWithGapsGivesRoceV2WithIpv4First) {
  const Table table{gid(0, "fe80::1", Type::kRoceV1), gid(1, "fe80::1"), gid(4, "2001:db8::1"),
                    gid(6, "192.0.2.1", Type::kRoceV1), gid(9, "192.0.2.1")};
  EXPECT_THAT(usable(table), ElementsAre(9, 4, 1));
  EXPECT_THAT(usable(table, "", 6), ElementsAre(6));
  EXPECT_THAT(usable(table, "", 5), IsEmpty());
}

TEST(Gids, Ipv6OnlyPassesLinkLocalOnesOver) {
  EXPECT_THAT(usable({gid(1, "fe80::1"), gid(2, "169.254.0.1"), gid(3, "2001:db8::1")}), ElementsAre(3, 2, 1));
}

TEST(Gids, BondNamedAsAnInterfaceKeepsOnlyItsOwn) {
  const std::vector<PortInfo> ports{
      {.device = "mlx5_0", .interfaces = {"eth0"}},
      {.device = "mlx5_bond_0",
       .interfaces = {"bond0", "bond0.7"},
       .gids = {gid(3, "192.0.2.1", Type::kRoceV2, "bond0"), gid(7, "198.51.100.1", Type::kRoceV2, "bond0.7")}}};
  const std::vector<PortChoice> chosen = choose_ports(ports, std::vector<std::string>{"bond0.7"});
  ASSERT_EQ(chosen.size(), 1);
  EXPECT_THAT(usable(ports[chosen[0].port].gids, chosen[0].interface), ElementsAre(7));
  EXPECT_ERROR(Unavailable, choose_ports(ports, std::vector<std::string>{"bond1"}), "'bond1'",
               "mlx5_bond_0:1 (bond0, bond0.7)");
}

TEST(Ports, SlowAndUnconfiguredOnesStandByUnlessNamed) {
  const Table set_up{gid(3, "192.0.2.1")};
  const std::vector<PortInfo> ports{{.device = "storage", .active = true, .gbit_per_s = 100, .gids = set_up},
                                    {.device = "fast", .active = true, .gbit_per_s = 400, .gids = set_up},
                                    {.device = "bare", .active = true, .gbit_per_s = 800, .gids = {gid(1, "fe80::1")}},
                                    {.device = "v1", .active = true},
                                    {.device = "unplugged", .gbit_per_s = 800, .gids = set_up}};
  EXPECT_THAT(port_troubles(ports, false), ElementsAre("is slower than fast:1", "", "has only a link-local address",
                                                       "has no usable GID", "is down"));
  EXPECT_THAT(port_troubles(ports, true), ElementsAre("", "", "", "has no usable GID", "is down"));
}

TEST(RailPairs, FollowSubnetsWhateverTheOrderOfPortsAndGids) {
  EXPECT_THAT(pairs({{gid(3, "10.0.0.1")}, {gid(5, "10.9.9.1"), gid(7, "10.0.1.1")}},
                    {{gid(3, "10.0.1.2")}, {gid(9, "10.0.0.2")}}),
              ElementsAre(RailPair{{0, 1}, {0, 0}}, RailPair{{1, 0}, {1, 0}}));
}

TEST(RailPairs, RoutedOnesGoInOrderPastAPortThatHasNoAddress) {
  EXPECT_THAT(pairs({{}, {gid(3, "10.1.1.1")}}, {{gid(3, "10.2.0.1")}, {gid(3, "10.2.1.1")}}),
              ElementsAre(RailPair{{1, 1}, {0, 0}}));
}

TEST(RailPairs, NeedOneFamilyAndOneLinkLayer) {
  const Table infiniband{gid(0, "fe80::2:c903:0:1", Type::kInfiniBand)};
  const Table ipv6{gid(3, "2001:db8:1::2"), gid(1, "fe80::2")};
  EXPECT_THAT(pairs({{gid(5, "10.0.0.1"), gid(3, "2001:db8::1")}}, {ipv6}), ElementsAre(RailPair{{0, 0}, {1, 0}}));
  EXPECT_THAT(pairs({{gid(5, "10.0.0.1")}}, {ipv6, infiniband}), IsEmpty());
  EXPECT_THAT(pairs({infiniband, infiniband}, {ipv6, infiniband}), ElementsAre(RailPair{{1, 1}, {0, 0}}));
}

// Two packages of four CPUs and four GPUs. GPU i is on bus 16 * i + 2, and has a NIC on the next bus, behind its
// switch.
class EightGpus {
 public:
  explicit EightGpus(int gpus_per_switch) : topology_(Topology::Detail::kDevices, xml(gpus_per_switch)) {}

  static std::string gpu(int i) { return fmt::format("0000:{:02x}:00.0", 16 * i + 2); }
  static std::string nic(int i) { return fmt::format("0000:{:02x}:00.0", 16 * i + 3); }
  const Topology* operator->() const { return &topology_; }

  uint32_t nearest(const Locality& to, std::initializer_list<int> nics = {0, 1, 2, 3, 4, 5, 6, 7}) const {
    std::vector<std::string> addresses;
    for (const int i : nics) addresses.push_back(nic(i));
    return topology_.nearest(addresses, to);
  }

 private:
  static std::string object(const char* type, int index, int cpus, int nodes, const std::string& inside = "") {
    return fmt::format(
        R"(<object type="{0}" os_index="{1}" cpuset="{2:#x}" complete_cpuset="{2:#x}" nodeset="{3:#x}" complete_nodeset="{3:#x}">{4}</object>)",
        type, index, cpus, nodes, inside);
  }

  static std::string device(const std::string& address, const char* kind) {
    return fmt::format(R"(<object type="PCIDev" pci_busid="{}" pci_type="{} [0000:0000] 00"/>)", address, kind);
  }

  static std::string xml(int gpus_per_switch) {
    std::string packages;
    for (int package = 0; package < 2; ++package) {
      const int cpus = 0xf << 4 * package;
      std::string inside = object("NUMANode", package, cpus, 1 << package);
      for (int cpu = 4 * package; cpu < 4 * package + 4; ++cpu) inside += object("PU", cpu, 1 << cpu, 1 << package);
      for (int first = 4 * package; first < 4 * package + 4; first += gpus_per_switch) {
        std::string devices;
        for (int i = first; i < first + gpus_per_switch; ++i)
          devices += device(gpu(i), "0302 [10de:2330]") + device(nic(i), "0207 [15b3:1021]");
        inside += fmt::format(
            R"(<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[{0:02x}-{2:02x}]">)"
            R"(<object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[{1:02x}-{2:02x}]" pci_busid="0000:{0:02x}:00.0" )"
            R"(pci_type="0604 [1000:c030] [0000:0000] 00">{3}</object></object>)",
            16 * first, 16 * first + 1, 16 * (first + gpus_per_switch) - 1, devices);
      }
      packages += object("Package", package, cpus, 1 << package, inside);
    }
    return "<?xml version=\"1.0\"?>\n<topology version=\"2.0\">" + object("Machine", 0, 0xff, 3, packages) +
           "</topology>";
  }

  Topology topology_;
};

TEST(NearestNic, IsTheOneOnTheGpusSwitch) {
  const EightGpus node(1);
  ASSERT_EQ(node->gpus().size(), 8);
  for (int i = 0; i < 8; ++i) EXPECT_EQ(node.nearest({node->gpus()[i]}), 1U << i);
  EXPECT_TRUE(node->share_a_switch(node.gpu(5), node.nic(5)));
  EXPECT_FALSE(node->share_a_switch(node.gpu(5), node.nic(4)));
  EXPECT_EQ(EightGpus(2).nearest({node.gpu(5)}), 0b110000);
}

TEST(NearestNic, IsOtherwiseOnTheSamePackage) {
  const EightGpus node(1);
  EXPECT_EQ(node.nearest({node.gpu(5)}, {0, 4, 7}), 0b110);
  EXPECT_EQ(node.nearest({node.gpu(5)}, {0, 1}), 0b11);
  EXPECT_EQ(node.nearest({.cpus = {1, 2}}), 0x0f);
  EXPECT_EQ(node.nearest({.cpus = {1, 6}}), 0xff);
  EXPECT_EQ(node.nearest({"not an address"}), 0xff);
  EXPECT_EQ(node->cpus_near(node.nic(6)), "4-7");
}

TEST(PeerRoutes, DealRailsToPollersAndFallBackOnlyWhenNoneIsLeft) {
  const std::vector<RailMask> working{0b1111, 1};
  PeerRoute route;
  EXPECT_THAT(route.choose(working, 2).connections, ElementsAre(0b0101, 0b1010));
  route.avoid(0b0101, "dead");
  EXPECT_THAT(route.choose(working, 2).connections, ElementsAre(0b1010));
  route.avoid(0b1010, "dead");
  EXPECT_EQ(route.choose(working, 2).transport, 1);
  EXPECT_THAT(route.choose(std::span(working).first(1), 1).connections, ElementsAre(0b1111));
}

TEST(PeerRoutes, TryLessOftenUntilATrialWorks) {
  PeerRoute route;
  route.avoid(1, "dead");
  std::vector<int> times;
  for (int second = 1; second <= 50; ++second) {
    if (!route.trial_due(1s)) continue;
    times.push_back(second);
    route.end_trial(false);
  }
  EXPECT_THAT(times, ElementsAre(1, 3, 7, 15, 31, 47));
  route.end_trial(true);
  EXPECT_TRUE(route.improved());
  EXPECT_EQ(route.choose(std::vector<RailMask>{1, 1}, 1).transport, 0);
}

TEST(PeerRoutes, GrowPatientWithAWriteThatStallsEachNewLink) {
  PeerRoute route;
  route.note_stall(route.patience(1s), 1s);
  route.note_stall(route.patience(1s), 1s);
  EXPECT_EQ(route.patience(1s), 8s);
  route.note_stall(60s, 1s);
  EXPECT_EQ(route.patience(1s), 2s);
}

}  // namespace
}  // namespace afdlink::test
