// What every transport must do.
#include "afdlink/transport/transport.h"

#include <sched.h>

#include <algorithm>
#include <random>

#include "afdlink/base/memory.h"
#include "afdlink/base/waiting.h"
#include "support/expect.h"
#include "support/fabric.h"

namespace afdlink::test {
namespace {

// More than a socket's buffers hold. RDMA has none, and may be emulated.
const uint64_t kBytes = list_in_environment("AFDLINK_TEST_DEVICES", "").empty() ? 8 << 20 : 3 << 20;
constexpr uint64_t kTargetName = 42;

struct Memory {
  Memory(Transport& transport, Region::Use use) : region(transport.add_region(fd.get(), kBytes, use)) {}
  std::span<std::byte> bytes() const { return {mapping.data(), kBytes}; }

  Fd fd = create_shared_memory("test", kBytes);
  Mapping mapping{fd.get(), 0, kBytes, Access::kWrite};
  std::unique_ptr<Region> region;
};

// Sockets stay in the network namespace that they were made in.
auto in_namespace(const std::string& name, const auto& action) {
  if (name.empty()) return action();
  const Fd own(::open("/proc/thread-self/ns/net", O_RDONLY));
  checked(::setns(Fd(::open(("/run/netns/" + name).c_str(), O_RDONLY)).get(), CLONE_NEWNET), "enter a namespace");
  const std::shared_ptr<void> go_back(nullptr, [&](void*) { ::setns(own.get(), CLONE_NEWNET); });
  return action();
}

struct End : Receiver {
  End(const Fabric& fabric, int side, bool flush)
      : network(fabric.namespaces.empty() ? "" : fabric.namespaces[side]), transport(in_namespace(network, [&] {
          return std::move(
              open_transports({.name = fabric.transport,
                               .interfaces = split_at_commas(fabric.interfaces.empty() ? "" : fabric.interfaces[side]),
                               .verbs = {.queue_pairs = fabric.queue_pairs, .flush_host_memory = flush},
                               .listen = {fabric.hosts.empty() ? kLoopback : fabric.hosts[side]},
                               .warn = [this](const std::string& text) { warnings.push_back(text); }})[0]);
        })) {
    auto* words = reinterpret_cast<uint64_t*>(source.mapping.data());
    std::generate_n(words, kBytes / 8, std::mt19937_64(reinterpret_cast<uintptr_t>(this)));
  }
  virtual ~End() = default;

  const Region* target(uint64_t name) override { return name == kTargetName ? landing.region.get() : nullptr; }
  void on_header(std::span<const std::byte> header) override {
    headers.emplace_back(reinterpret_cast<const char*>(header.data()), header.size());
    if (on_arrival) on_arrival();
  }

  bool write_to(const End& peer, const std::vector<Range>& ranges, const std::string& header, uint64_t from = 0,
                uint64_t to = 0) {
    return connection->write({source.region.get(), from, kTargetName, peer.landing.region->key(), to, ranges,
                              std::as_bytes(std::span(header))});
  }

  uint64_t count(uint64_t Rail::*counter) const {
    uint64_t sum = 0;
    for (const Rail& rail : transport->rails()) sum += rail.*counter;
    return sum;
  }

  std::string network;
  std::vector<std::string> warnings;
  std::unique_ptr<Transport> transport;
  Memory source{*transport, Region::Use::kSource};
  Memory landing{*transport, Region::Use::kTarget};
  std::unique_ptr<Connection> connection;
  std::vector<std::string> headers;
  std::function<void()> on_arrival;
};

class Conformance : public ::testing::TestWithParam<std::string> {
 protected:
  explicit Conformance(bool flush = false)
      : a_(fabric_named(GetParam()), 0, flush), b_(fabric_named(GetParam()), 1, flush) {
    connect();
  }

  static void await_ready(Connection& connection) {
    for (const Nanos deadline = now() + 60s; !connection.ready(); ::sched_yield()) {
      if (now() > deadline) throw Timeout("a connection was not set up");
    }
  }

  void answer(const std::string& offer) {
    b_.connection = in_namespace(b_.network, [&] { return b_.transport->answer(offer); });
    await_ready(*b_.connection);
    a_.connection->confirm(b_.connection->address());
  }

  void connect() {
    a_.connection = a_.transport->offer(kAllRails);
    answer(a_.connection->address());
    await_ready(*a_.connection);
    // The answering end may write only once the token has reached it.
    const uint64_t before = b_.headers.size();
    if (!a_.write_to(b_, {}, "hello") ||
        !poll_until([&] { return b_.headers.size() > before && a_.connection->writes_finished() == 1; })) {
      throw Timeout("a new connection carried nothing");
    }
    b_.headers.pop_back();
  }

  [[nodiscard]] bool poll_until(const std::function<bool()>& done) {
    for (const Nanos deadline = now() + 60s; now() < deadline;) {
      for (End* end : {&a_, &b_}) {
        if (end->connection && end->connection->ready()) end->connection->poll(*end);
      }
      if (done()) return true;
    }
    return false;
  }

  End a_;
  End b_;
};
INSTANTIATE_TEST_SUITE_P(On, Conformance, ::testing::ValuesIn(fabrics_under_test("tcp")),
                         [](const auto& test) { return test.param; });

TEST_P(Conformance, HeaderComesOnlyOnceItsRangesAreVisibleAndNothingElseIsWritten) {
  std::vector<Range> ranges;
  for (uint64_t i = 0; i < kMaxRanges; ++i) ranges.push_back({i * 70001, i * i * 61});
  std::vector<std::byte> expected(kBytes);
  for (const Range& range : ranges) {
    std::ranges::copy(a_.source.bytes().subspan(13 + range.offset, range.bytes), &expected[4099 + range.offset]);
  }
  b_.on_arrival = [&] { EXPECT_TRUE(std::ranges::equal(b_.landing.bytes(), expected)); };
  ASSERT_TRUE(a_.write_to(b_, ranges, "rows", 13, 4099));
  ASSERT_TRUE(poll_until([&] { return !b_.headers.empty(); }));
  EXPECT_EQ(b_.headers[0], "rows");
}

TEST_P(Conformance, LargeWritesCrossInBothDirectionsAtOnce) {
  ASSERT_TRUE(a_.write_to(b_, {{0, kBytes}}, "a"));
  ASSERT_TRUE(b_.write_to(a_, {{0, kBytes}}, "b"));
  ASSERT_TRUE(poll_until([&] { return !a_.headers.empty() && !b_.headers.empty(); }));
  EXPECT_TRUE(std::ranges::equal(b_.landing.bytes(), a_.source.bytes()));
  EXPECT_TRUE(std::ranges::equal(a_.landing.bytes(), b_.source.bytes()));
}

TEST_P(Conformance, FullQueueRefusesAndEveryAcceptedWriteArrivesInOrder) {
  std::vector<std::string> sent;
  const auto write_next = [&] {
    const size_t index = sent.size();
    std::string header(index * 37 % (kMaxHeaderBytes + 1), static_cast<char>('a' + index % 26));
    const std::vector<Range> ranges(index % 3, {index, index * 53 % 9000});
    const bool accepted = a_.write_to(b_, ranges, header);
    if (accepted) sent.push_back(std::move(header));
    return accepted;
  };
  while (write_next()) ASSERT_LT(sent.size(), 100000);  // Nobody polls, so it must fill.
  EXPECT_FALSE(a_.connection->failed());
  const size_t total = sent.size() + 1000;
  ASSERT_TRUE(poll_until([&] {
    while (sent.size() < total && write_next()) {
    }
    return b_.headers.size() == total && a_.connection->writes_finished() == 1 + total;
  }));
  EXPECT_EQ(b_.headers, sent);
  EXPECT_EQ(a_.connection->writes_started(), 1 + total);
}

TEST_P(Conformance, ArmedConnectionWakesItsSleeper) {
  Sleeper sleeper;
  sleeper.watch(b_.connection->wake_fd(), true);
  std::atomic<uint32_t> sleepers = 0;
  for (size_t round = 1; round <= 3; ++round) {
    do {
      b_.connection->arm();
    } while (b_.connection->poll(b_));
    sleeper.sleep(sleepers, 0s, [] { return false; });  // Uses up earlier edges.
    ASSERT_TRUE(a_.write_to(b_, {}, "wake"));
    const Nanos start = now();
    sleeper.sleep(sleepers, 60s, [] { return false; });
    ASSERT_LT(now() - start, 59s);
    ASSERT_TRUE(poll_until([&] { return b_.headers.size() == round; }));
  }
}

TEST_P(Conformance, WriteOutsideTheTargetFailsTheConnection) {
  a_.write_to(b_, {{0, 16}}, "stray", 0, kBytes - 8);
  ASSERT_TRUE(poll_until([&] { return a_.connection->failed() || b_.connection->failed(); }));
  EXPECT_TRUE(b_.headers.empty());
  EXPECT_EQ(b_.landing.bytes()[kBytes - 8], std::byte{0});
}

TEST_P(Conformance, LostPeerFailsTheConnectionAndANewOneWorks) {
  b_.connection.reset();
  a_.write_to(b_, {{0, 4096}}, "into the void");
  ASSERT_TRUE(poll_until([&] { return a_.connection->failed(); }));
  EXPECT_FALSE(a_.write_to(b_, {}, "refused"));
  EXPECT_TRUE(std::ranges::all_of(b_.landing.bytes().first(4096), [](std::byte byte) { return byte == std::byte{0}; }));

  connect();
  ASSERT_TRUE(a_.write_to(b_, {{0, 4096}}, "again"));
  ASSERT_TRUE(poll_until([&] { return !b_.headers.empty(); }));
  EXPECT_EQ(b_.headers, std::vector<std::string>{"again"});
}

TEST_P(Conformance, PeerWithAnotherTokenIsRefusedAndDeliversNothing) {
  a_.connection = a_.transport->offer(kAllRails);
  std::istringstream fields(a_.connection->address());
  std::string forged;
  for (std::string field; fields >> field;) {  // The token is the one long number.
    forged += (field.size() > 10 && field.find(':') == std::string::npos ? "12345" : field) + " ";
  }
  answer(forged);
  bool written = false;
  ASSERT_TRUE(poll_until([&] {
    written = written || b_.write_to(a_, {}, "forged");
    return !a_.warnings.empty() || a_.connection->failed() || b_.connection->failed();
  }));
  EXPECT_THAT(a_.connection->failure() + b_.connection->failure() + ::testing::PrintToString(a_.warnings),
              ::testing::HasSubstr("token"));
  EXPECT_THAT(a_.headers, ::testing::IsEmpty());
}

TEST_P(Conformance, MalformedAddressIsRefused) {
  EXPECT_ERROR(InvalidArgument, b_.transport->answer("nonsense"), "malformed");
}

// Verbs, with host memory standing in for a device's.
class Verbs : public Conformance {
 protected:
  Verbs() : Conformance(true) {}
};
std::vector<std::string> verbs_fabrics() {
  std::vector<std::string> names = fabrics_under_test("");
  std::erase_if(names, [](const std::string& name) { return fabric_named(name).transport != "verbs"; });
  return names;
}
INSTANTIATE_TEST_SUITE_P(On, Verbs, ::testing::ValuesIn(verbs_fabrics()), [](const auto& test) { return test.param; });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Verbs);

TEST_P(Verbs, HeaderWaitsForAReadOnEachRailThatCarriedItsRanges) {
  const uint64_t rails = b_.transport->rails().size();
  std::vector<uint64_t> flushes_at_arrival;
  uint64_t flushes_before_poll = 0;
  b_.on_arrival = [&] { flushes_at_arrival.push_back(flushes_before_poll); };
  ASSERT_TRUE(a_.write_to(b_, {{0, 1 << 20}}, "striped"));
  ASSERT_TRUE(a_.write_to(b_, {{1 << 20, 8}}, "small"));
  ASSERT_TRUE(a_.write_to(b_, {}, "no ranges"));
  ASSERT_TRUE(poll_until([&] {
    flushes_before_poll = b_.count(&Rail::flushes);
    return b_.headers.size() == 3;
  }));
  // A read that an earlier poll had not posted cannot have completed.
  EXPECT_THAT(flushes_at_arrival, ::testing::ElementsAre(rails, rails + 1, rails + 1));
  EXPECT_EQ(b_.count(&Rail::flushes), rails + 1);
  EXPECT_TRUE(std::ranges::equal(b_.landing.bytes().first(1 << 20), a_.source.bytes().first(1 << 20)));
}

TEST_P(Verbs, WritesKeepToTheRailNearestTheirSource) {
  const size_t last = a_.transport->rails().size() - 1;
  a_.source.region = a_.transport->add_region(a_.source.fd.get(), kBytes, Region::Use::kSource, 1U << last);
  for (const uint64_t bytes : {100, 1 << 20, 100}) ASSERT_TRUE(a_.write_to(b_, {{0, bytes}}, "near"));
  ASSERT_TRUE(poll_until([&] { return b_.headers.size() == 3; }));
  EXPECT_EQ(a_.transport->rails()[last].bytes, 200 + (1 << 20));
}

}  // namespace
}  // namespace afdlink::test
