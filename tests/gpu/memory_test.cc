// Where blocks and mirrors lie, and that ranks of every kind work together. Only the emulation has several domains, and
// a stand-in for GPUDirect.
#include <fstream>

#include "afdlink/base/waiting.h"
#include "afdlink/proto/query.h"
#include "gpu/fixture.h"
#include "support/random_groups.h"

namespace afdlink::test {
namespace {

using ::testing::HasSubstr;
using workload::Tokens;

class Placing : public GpuTest, protected RandomGroups {
 protected:
  gpu::DeviceOptions gpu(int index, const std::string& memory = "auto") const {
    return {fmt::format("{}:{}", GetParam().back_end, index), memory};
  }

  static int mappings(const char* name) {
    std::ifstream maps("/proc/self/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);) count += line.find(name) != std::string::npos ? 1 : 0;
    return count;
  }
};
INSTANTIATE_TEST_SUITE_P(Emulated, Placing,
                         ::testing::Values(Setting{"emulated32", 1, "auto"}, Setting{"emulated64", 2, "auto"}),
                         [](const auto& test) { return test.param.name(); });

TEST_P(Placing, AutoTakesDeviceMemoryOnlyAfterATestTransferAndSaysWhy) {
  const Group group = small_group(3, 1);
  const GpuAttention direct(group, 0, gpu(0), options(Role::kAttention));
  const GpuAttention without(group, 1, gpu(1), options(Role::kAttention));
  const GpuAttention asked(group, 2, gpu(0, "host"), options(Role::kAttention));
  const std::vector<Holder> holders = query_scheduler(cluster_.scheduler_address()).groups.at(0).holders;
  EXPECT_TRUE(holders[0].memory.on_device());
  EXPECT_THAT(holders[0].memory.reason, HasSubstr("passed a test transfer"));
  EXPECT_FALSE(holders[1].memory.on_device());
  EXPECT_THAT(holders[1].memory.reason, HasSubstr("no GPUDirect: cannot export a dma-buf"));
  EXPECT_FALSE(holders[2].memory.on_device());
}

TEST_P(Placing, ProbeOfMemoryThatTheTransportCannotReachIsRefused) {
  EXPECT_TRUE(throws<Error>([&] { probe_server(socket(Role::kFfn), create_eventfd().get()); }));
}

TEST_P(Placing, DeviceBlocksThatAReaderCannotReachAreExplained) {
  const Group group = small_group();
  GpuAttention a(group, 0, gpu(1, "device"), options(Role::kAttention));
  Ffn f(group, 0, {options(Role::kFfn)});
  a.wait_ready();
  const Handle handle = a.send({1});
  EXPECT_TRUE(eventually([&] {
    return throws<Timeout>([&] { a.wait(handle, 1, kBrief); }, {"out of the NIC's reach", "dma-buf"});
  }));
}

TEST_P(Placing, DevicesThatCannotBeUsedSayWhy) {
  const auto attach = [&](const gpu::DeviceOptions& device) {
    gpu::Attention(small_group(), 0, device, options(Role::kAttention));
  };
  EXPECT_ERROR(Unavailable, attach(gpu(4)), ":4", "sees 4 GPUs");
  EXPECT_ERROR(Unavailable, attach({"xpu:0"}), "libafdlink_xpu.so");
  EXPECT_ERROR(InvalidArgument, attach({"../cuda:0"}), "named as in");
  EXPECT_ERROR(InvalidArgument, attach({"cuda:x"}), "named as in");
  EXPECT_ERROR(InvalidArgument, attach(gpu(0, "managed")), "auto, device or host");
  for (const char* back_end : {AFDLINK_BUILT_BACK_ENDS})
    EXPECT_ERROR(Unavailable, attach({back_end + std::string(":99")}), "GPU");
}

TEST_P(Placing, RanksOfAnyKindAndDomainGiveTheSameResults) {
  for (int seed = 0; seed < 12 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random_.seed(seed);
    const Group group = random_group(small_group());
    const auto anywhere = [&] { return options(static_cast<Role>(pick(0, 1))); };
    std::deque<std::variant<Attention, GpuAttention>> senders;
    std::deque<std::variant<Ffn, GpuFfn>> servers;
    const auto add = [&](auto& ranks, int rank, const auto& own) {
      if (const int kind = pick(-1, 2); kind < 0) {
        ranks.emplace_back(std::in_place_index<0>, group, rank, own);
      } else {
        ranks.emplace_back(std::in_place_index<1>, group, rank, gpu(kind), own);
      }
    };
    for (int rank = 0; rank < group.attention_ranks; ++rank) add(senders, rank, anywhere());
    for (int rank = 0; rank < group.ffn_ranks; ++rank) add(servers, rank, FfnOptions{anywhere()});
    for (auto& sender : senders) std::visit([](auto& rank) { rank.wait_ready(); }, sender);
    for (auto& server : servers) std::visit([](auto& rank) { rank.wait_ready(); }, server);

    std::vector<Tokens> inputs;
    std::vector<Handle> handles;
    for (auto& sender : senders) {
      Tokens& tokens = inputs.emplace_back(random_tokens(group));
      handles.push_back(std::visit(Overloaded{[&](Attention& a) { return dispatch(a, tokens); },
                                              [&](GpuAttention& a) { return a.dispatch(tokens); }},
                                   sender));
    }
    const auto serve_on_gpu = [](GpuFfn& f) {
      GpuFfn::Received received = f.accept({.stage = 0});
      f.answer(received);
    };
    for (auto& server : servers)
      std::visit(Overloaded{[](Ffn& f) { serve_one(f, {.stage = 0}); }, serve_on_gpu}, server);
    for (int rank = 0; rank < group.attention_ranks; ++rank) {
      const auto on_gpu = [&](GpuAttention& a) { return patiently([&] { return a.combine(handles[rank]); }); };
      EXPECT_EQ(std::visit(Overloaded{[&](Attention& a) { return combine(a, handles[rank]); }, on_gpu}, senders[rank]),
                expected_result(group, rank, 0, inputs[rank]));
    }
  }
}

TEST_P(Placing, DeviceMirrorMovesWhenItsKeeperIsLost) {
  const Group group = small_group(2, 2);
  GpuAttention even(group, 0, gpu(2), options(Role::kAttention)), odd(group, 1, gpu(2), options(Role::kAttention));
  GpuFfn stays(group, 0, gpu(0), FfnOptions{options(Role::kFfn)});
  std::optional<GpuFfn> keeper(std::in_place, group, 1, gpu(0), FfnOptions{options(Role::kFfn)});
  wait_ready(even, odd, stays, *keeper);
  Tokens tokens(group, 4, 1);
  tokens.ids = {0, 1, 2, 3, 0, 1, 2, 3};
  const Handle handle = odd.dispatch(tokens);
  odd.settle();
  EXPECT_EQ(mappings("afdlink-mirror"), 0);
  keeper.reset();
  for (int layer = 0; layer < 2; ++layer) {
    const Handle open = layer == 0 ? handle : odd.dispatch(tokens, 0, layer);
    GpuFfn::Received received = stays.accept();
    stays.answer(received);
    EXPECT_EQ(patiently([&] { return odd.combine(open); }), expected_result(resolved(group), 1, layer, tokens));
  }
}

TEST_P(Placing, MemoryOfPeersThatHaveGoneIsReleased) {
  const Group group = resolved(small_group());
  GpuAttention a = attention(group);
  Tokens tokens(group, 4, 1);
  for (int life = 0; life < 8; ++life) {
    {
      GpuFfn f = ffn(group);
      wait_ready(a, f);
      const Handle handle = a.dispatch(tokens);
      f.serve_one();
      ASSERT_EQ(a.combine(handle), expected_result(group, 0, 0, tokens));
    }
    ASSERT_TRUE(eventually([&] { return throws<Timeout>([&] { a->wait_ready(Seconds(0)); }); }));
  }
  EXPECT_TRUE(eventually([&] { return mappings("emulated-device") <= 2; }));  // Its outbox, and its last peer's.
}

}  // namespace
}  // namespace afdlink::test
