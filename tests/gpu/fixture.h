// GPU ranks on real daemons. They run on both emulations, or with AFDLINK_TEST_DEVICE=cuda or hip on the first GPU.
#pragma once

#include <deque>

#include "afdlink/daemon/cli/workbench.h"
#include "support/cluster.h"

namespace afdlink::test {

struct Setting {
  std::string back_end;
  int nodes;  // With two, attention ranks are on the first and FFN ranks on the second.
  std::string memory;

  bool emulated() const { return back_end.starts_with("emulated"); }
  std::string name() const { return fmt::format("{}_{}_{}", back_end, nodes == 1 ? "local" : "tcp", memory); }
  friend void PrintTo(const Setting& setting, std::ostream* out) { *out << setting.name(); }
};
std::vector<Setting> settings();
// A CPU rank reads device memory only through a NIC with GPUDirect, which a real GPU here may lack.
std::vector<Setting> settings_beside_cpu_ranks();

#define FOR_EACH_SETTING(Suite, settings) \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(settings), ::testing::PrintToStringParamName())

// A GPU rank with a stream of its own. The rank goes first, which ends its waits.
template <typename Rank>
struct OnGpu : workload::Workbench {
  template <typename Options>
  OnGpu(const Group& group, int own_index, const gpu::DeviceOptions& device, const Options& options)
      : Workbench(device.device), index(own_index), rank(group, own_index, device, options) {}

  Rank* operator->() { return &rank; }
  void wait_ready() { rank.wait_ready(); }
  // Throws what has failed on the stream.
  void settle() {
    finish();
    rank.check();
  }

  int index;
  Rank rank;
};

struct GpuAttention : OnGpu<gpu::Attention> {
  using OnGpu::OnGpu;

  Handle dispatch(workload::Tokens& tokens, int stage = 0, int layer = 0);
  MutableTensor start_combine(const Handle& handle, TimeLimit timeout = {});
  std::vector<std::byte> combine(const Handle& handle, TimeLimit timeout = {});
  Handle send(const Numbers& numbers, const SendOptions& options = {});
  // FFN rank 0's reply of `count` numbers.
  MutableTensor start_wait(const Handle& handle, int64_t count, TimeLimit timeout = {});
  Numbers wait(const Handle& handle, int64_t count, TimeLimit timeout = {});
};

struct GpuFfn : OnGpu<gpu::Ffn> {
  using OnGpu::OnGpu;

  struct Received {
    gpu::Batch batch;
    gpu::Destination destination;
  };
  Received receive(const gpu::Lockstep& options = {});
  Received accept(const ReceiveOptions& options = {});
  // With the built-in experts. Returns the senders.
  std::vector<int> answer(Received& received);
  std::vector<int> serve_one(const gpu::Lockstep& options = {});
  std::vector<int> senders(const Received& received) const;
};

class GpuTest : public ::testing::TestWithParam<Setting> {
 protected:
  GpuTest();
  void TearDown() override;

  const std::string& socket(Role role) const {
    return role == Role::kFfn ? cluster_.sockets().back() : cluster_.sockets()[0];
  }
  gpu::DeviceOptions device() const { return {GetParam().back_end + ":0", GetParam().memory}; }
  static Group small_group(int attention_ranks = 1, int ffn_ranks = 1);  // See ClusterTest.

  GpuAttention attention(const Group& group, int rank = 0) {
    return {group, rank, device(), options(Role::kAttention)};
  }
  GpuFfn ffn(const Group& group, int rank = 0) { return {group, rank, device(), FfnOptions{options(Role::kFfn)}}; }
  RankOptions options(Role role) const { return {socket(role), kLong}; }
  // A process that serves FFN rank `rank` of a small_group on this device, with the built-in experts.
  std::unique_ptr<ChildProcess> start_ffn(const Group& group, int rank = 0);

  LocalCluster cluster_;
};

// A wait may have to make way for the mapping of a newcomer's memory, and is then repeated.
auto patiently(const auto& wait) {
  for (const Nanos deadline = now() + 60s;;) {
    try {
      return wait();
    } catch (const Unavailable& error) {
      if (now() > deadline || !std::string_view(error.what()).ends_with("wait again")) throw;
    }
  }
}

// For what must not happen.
inline bool eventually_within(Seconds span, const std::function<bool()>& condition) {
  const auto deadline = now() + span;
  return eventually([&] { return now() > deadline || condition(); }) && condition();
}

bool is_all_nan(const std::vector<std::byte>& float32s);

}  // namespace afdlink::test
