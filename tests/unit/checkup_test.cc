#include "afdlink/daemon/cli/checkup.h"

#include "afdlink/base/error.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::MatchesRegex;

class Checkup : public ::testing::Test {
 protected:
  // "topic, level: text -> remedy", for whatever is not in order.
  std::vector<std::string> complaints() const {
    std::vector<std::string> lines;
    for (const auto& [level, topic, text, remedy] : examine(machine_)) {
      if (level == Finding::Level::kOk) continue;
      lines.push_back(
          fmt::format("{}, {}: {} -> {}", topic, level == Finding::Level::kError ? "error" : "warning", text, remedy));
    }
    return lines;
  }
  void expect(const char* pattern) const { EXPECT_THAT(complaints(), ElementsAre(MatchesRegex(pattern))); }

  Machine machine_{.ports = {{.device = "mlx5_0",
                              .active = true,
                              .mtu = 4096,
                              .largest_mtu = 4096,
                              .dma_buf = true,
                              .interfaces = {"eth2"},
                              .gids = {{.index = 3, .bytes = {0x20, 0x01, 0x0d, 0xb8}}}}},
                   .gpus = {{"0000:12:00.0", {"mlx5_0:1"}, true}},
                   .isolated_cpus = "2-3"};
};

TEST_F(Checkup, PassesASoundMachine) { EXPECT_THAT(complaints(), IsEmpty()); }

TEST_F(Checkup, NamesEachFaultWithItsRemedy) {
  const auto with = [&](const std::function<void()>& fault, const char* pattern) {
    const Machine sound = machine_;
    fault();
    expect(pattern);
    machine_ = sound;
  };
  const auto port = [&]() -> PortInfo& { return machine_.ports[0]; };
  with([&] { port().active = false; }, "link, error: mlx5_0:1 is down -> .*ip link set eth2 up");
  with([&] { port() = {.device = "mlx5_0", .infiniband = true}; }, "link, error: .*subnet manager.*");
  with([&] { port() = {.device = "mlx5_0", .unopened = "Permission denied"}; },
       "permissions, error: .*denied -> .*uverbs.*");
  with([&] { port().gids[0].type = Gid::Type::kRoceV1; }, "gid, error: .* -> enable RoCE v2.*");
  with([&] { port().gids[0].bytes = {0xfe, 0x80}; }, "gid, warning: .*link-local.* -> .*dev eth2");
  with([&] { port().mtu = 1024; }, "mtu, warning: .*1024.*4096 -> .*ip link set eth2 mtu.*");
  with([&] { port().dma_buf = false; }, "dma-buf, warning: .*host memory -> .*5.12.*");
  with([&] { machine_.memlock_bytes = 65536; }, "memlock, error: .*65536 bytes.* -> ulimit -l unlimited.*");
  with([&] { machine_.gpus[0].shares_a_switch = false; }, "locality, warning: GPU 0000:12:00.0 .*through a CPU -> .*");
  with([&] { machine_.isolated_cpus = ""; }, "cores, warning: .* -> .*isolcpus.*");
  with([&] { machine_.ports = {}; }, "devices, warning: .*TCP -> .*ib_uverbs.*");
}

}  // namespace
}  // namespace afdlink::test
