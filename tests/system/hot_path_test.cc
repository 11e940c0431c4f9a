// Once warm, an exchange allocates nothing and leaks nothing.
#include <cstdlib>
#include <filesystem>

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

using HotPath = OwnClusterTest;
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
  // A rank's first sleep makes what it sleeps in.
  EXPECT_ERROR(Timeout, f.receive({.timeout = kBrief}));
  const Handle unanswered = send(a, {1}, {.stage = 1, .layer = 1});
  f.receive();
  EXPECT_ERROR(Timeout, a.wait(unanswered, kBrief));
  exchange(1);

  const int64_t before = allocations;
  ASSERT_GT(before, 0);
  for (int i = 0; i < 200; ++i) exchange(i % 9);
  EXPECT_EQ(allocations, before);
}

TEST_P(HotPath, RanksThatLeaveGiveBackEveryDescriptor) {
  const auto descriptors = [&] {
    std::vector<ptrdiff_t> counts;
    for (const pid_t pid :
         {::getpid(), cluster().server(0).pid(), cluster().server(GetParam() == "local" ? 0 : 1).pid()}) {
      counts.push_back(std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", pid)), {}));
    }
    return counts;
  };
  const Group group = small_group();
  Ffn f = ffn(group);
  const auto visit = [&](Attention& a) {
    const Handle handle = send(a, {1});
    echo_one(f);
    a.wait(handle);
  };
  Attention first = attention(group);
  visit(first);
  const std::vector<ptrdiff_t> before = descriptors();
  for (int i = 0; i < 10; ++i) {
    first.close();
    first = attention(group);
    visit(first);
  }
  // Each rank may since have made what it sleeps in.
  EXPECT_TRUE(eventually([&] {
    const std::vector<ptrdiff_t> after = descriptors();
    return after[0] <= before[0] + 2 && after[1] <= before[1] && after[2] <= before[2];
  }));
}

}  // namespace
}  // namespace afdlink::test
