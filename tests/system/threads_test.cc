// Ranks that are driven from several threads.
#include <future>
#include <thread>

#include "support/cluster.h"

namespace afdlink::test {
namespace {

using workload::Tokens;

using Threads = ClusterTest;
FOR_EACH_TOPOLOGY(Threads);

TEST_P(Threads, EachStageOnItsOwnThreadAgainstSeveralReceivers) {
  const Group group = resolved(small_group(2, 1));
  std::array senders{attention(group, 0), attention(group, 1)};
  Ffn f = ffn(group);
  std::atomic<int> served = 0;
  const auto serve = [&] {
    EXPECT_ERROR(
        Unavailable,
        while (true) {
          Batch batch = f.receive();
          served += static_cast<int>(batch.requests().size());
          answer(f, batch);
        },
        "closed");
  };
  const auto decode = [&](int rank, int stage) {
    for (int layer = 0; layer < 200; ++layer) {
      Tokens tokens(group, 1 + layer % 8, layer * 6 + rank * 3 + stage);
      ASSERT_EQ(combine(senders[rank], dispatch(senders[rank], tokens, stage, layer)),
                expected_result(group, rank, layer, tokens));
    }
  };
  const std::array receivers{std::jthread(serve), std::jthread(serve)};
  std::vector<std::jthread> decoders;
  decoders.reserve(6);
  for (int i = 0; i < 6; ++i) decoders.emplace_back(decode, i / 3, i % 3);
  decoders.clear();
  f.close();
  EXPECT_EQ(served, 6 * 200);
}

// Starts `wait` on another thread, and returns once that thread has gone to sleep in it.
class Sleeping {
 public:
  RankOptions options(const std::string& socket) {
    return {socket, kLong, [this] { asleep_ = true; }};
  }

  std::future<void> start(const std::function<void()>& wait) {
    asleep_ = false;
    std::future<void> result = std::async(std::launch::async, wait);
    EXPECT_TRUE(eventually([&] { return asleep_.load(); }));
    return result;
  }

 private:
  std::atomic<bool> asleep_ = false;
};

TEST_P(Threads, CancelAndCloseEndAnotherThreadsWait) {
  Sleeping sleeping;
  Attention a(small_group(), 0, sleeping.options(socket(Role::kAttention)));
  Handle handle = send(a, {1});
  std::future<void> waiter = sleeping.start([&] { a.wait(handle); });
  EXPECT_ERROR(InvalidArgument, send(a, {2}), "in use by another thread");
  a.cancel(handle);
  EXPECT_ERROR(InvalidArgument, waiter.get(), "cancelled");

  handle = send(a, {3});
  waiter = sleeping.start([&] { a.wait(handle); });
  a.close();
  EXPECT_ERROR(Unavailable, waiter.get(), "closed");
  EXPECT_ERROR(Unavailable, a.check(), "closed");
}

TEST_P(Threads, RequestAfterALongIdleIsServed) {
  const Group group = small_group();
  Sleeping sleeping;
  Attention a = attention(group);
  Ffn f(group, 0, {sleeping.options(socket(Role::kFfn))});
  wait_ready(a, f);
  std::future<void> server = sleeping.start([&] { echo_one(f); });
  EXPECT_EQ(first_reply(a, send(a, {4})), Numbers{4});
  server.get();
}

}  // namespace
}  // namespace afdlink::test
