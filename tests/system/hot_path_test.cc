// Once warm, an exchange allocates nothing and leaks nothing.
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "support/cluster.h"

namespace {
thread_local int64_t allocations = 0;
}

void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return std::malloc(bytes); }
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace afdlink::test {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

int64_t open_descriptors(pid_t pid) {
  return std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", pid)), {});
}

int64_t resident_pages(pid_t pid) {
  int64_t pages = 0;
  std::ifstream(fmt::format("/proc/{}/statm", pid)) >> pages >> pages;
  return pages;
}

class HotPath : public OwnClusterTest {
 protected:
  std::vector<int64_t> for_each_process(int64_t (*measure)(pid_t)) {
    std::vector<int64_t> values{measure(::getpid()), measure(cluster().scheduler().pid())};
    for (int node = 0; node < std::ssize(cluster().sockets()); ++node)
      values.push_back(measure(cluster().server(node).pid()));
    return values;
  }
};
FOR_EACH_TOPOLOGY(HotPath);

TEST_P(HotPath, AllocatesNothing) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  wait_ready(a, f);
  workload::Tokens tokens(group, 8, 1);
  const auto exchange = [&](int64_t count) {
    tokens.count = count;
    const Handle routed = dispatch(a, tokens);
    {
      Batch batch = f.receive();
      f.respond(batch, batch.tokens());
    }
    a.combine(routed, tokens.x());
    const Handle dense = a.send(std::array<Tensor, 1>{tokens.x()});
    echo_one(f);
    a.wait(dense);
  };
  exchange(1);
  EXPECT_ERROR(Timeout, f.receive({.timeout = kBrief}));  // By now the views have settled.
  exchange(1);

  const int64_t before = allocations;
  ASSERT_GT(before, 0);
  for (int i = 0; i < 200; ++i) exchange(i % 9);
  EXPECT_EQ(allocations, before);
}

TEST_P(HotPath, MillionExchangesLeaveMemoryAndDescriptorsFlat) {
  const Group group = small_group();
  Attention a = attention(group);
  Ffn f = ffn(group);
  const Numbers payload(16, 1);
  const auto exchange = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      for (int stage = 0; stage < 3; ++stage) send(a, payload, {.stage = stage});
      for (int stage = 0; stage < 3; ++stage) echo_one(f);
      for (int stage = 0; stage < 3; ++stage) a.wait(a.open_request(stage));
    }
  };
  exchange(1000);
  const std::vector<int64_t> pages = for_each_process(resident_pages);
  const std::vector<int64_t> descriptors = for_each_process(open_descriptors);
  const bool slow = fabric_named(GetParam()).transport != "tcp" || kSanitized;
  exchange(slow ? 2000 : 333'334);
  EXPECT_THAT(for_each_process(open_descriptors), ::testing::Pointwise(::testing::Le(), descriptors));
  // A sanitizer's own memory grows, and ASan looks for leaks itself. The margin is for a server's 5 s of timings.
  for (size_t i = 0; i < pages.size() && !kSanitized; ++i)
    EXPECT_LE(for_each_process(resident_pages)[i], pages[i] + 256) << "process " << i;
}

TEST_P(HotPath, RanksThatLeaveGiveBackEveryDescriptor) {
  const Group group = small_group();
  Ffn f = ffn(group);
  const auto visit = [&](Attention& a) {
    const Handle handle = send(a, {1});
    echo_one(f);
    a.wait(handle);
  };
  Attention first = attention(group);
  visit(first);
  const std::vector<int64_t> before = for_each_process(open_descriptors);
  for (int i = 0; i < 10; ++i) {
    first.close();
    first = attention(group);
    visit(first);
  }
  EXPECT_TRUE(
      eventually([&] { return std::ranges::equal(for_each_process(open_descriptors), before, std::less_equal()); }));
}

}  // namespace
}  // namespace afdlink::test
