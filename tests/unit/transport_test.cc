// What every transport must do.
#include "afdlink/transport/transport.h"

#include <algorithm>
#include <random>

#include "afdlink/base/memory.h"
#include "afdlink/base/waiting.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

constexpr uint64_t kBytes = 8 << 20;  // More than a socket's buffers hold.
constexpr uint64_t kTargetName = 42;

struct Memory {
  Memory(Transport& transport, Region::Use use) : region(transport.add_region(fd.get(), kBytes, use)) {}
  std::span<std::byte> bytes() const { return {mapping.data(), kBytes}; }

  Fd fd = create_shared_memory("test", kBytes);
  Mapping mapping{fd.get(), 0, kBytes, Access::kWrite};
  std::unique_ptr<Region> region;
};

struct End : Receiver {
  explicit End(const TransportOptions& options) : transport(open_transport(options).transport) {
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

  std::unique_ptr<Transport> transport;
  Memory source{*transport, Region::Use::kSource};
  Memory landing{*transport, Region::Use::kTarget};
  std::unique_ptr<Connection> connection;
  std::vector<std::string> headers;
  std::function<void()> on_arrival;
};

std::vector<std::string> transports() {
  return verbs_interfaces().empty() ? std::vector<std::string>{"tcp"} : std::vector<std::string>{"tcp", "verbs"};
}

class Conformance : public ::testing::TestWithParam<std::string> {
 protected:
  Conformance() { connect(); }

  static TransportOptions options(int side) {
    return {.name = GetParam(), .interface = GetParam() == "verbs" ? verbs_interfaces()[side] : ""};
  }

  void connect() {
    a_.connection = a_.transport->offer();
    b_.connection = b_.transport->answer(a_.connection->address());
    a_.connection->confirm(b_.connection->address());
  }

  [[nodiscard]] bool poll_until(const std::function<bool()>& done) {
    for (const Nanos deadline = now() + 60s; now() < deadline;) {
      for (End* end : {&a_, &b_}) {
        if (end->connection) end->connection->poll(*end);
      }
      if (done()) return true;
    }
    return false;
  }

  End a_{options(0)};
  End b_{options(1)};
};
INSTANTIATE_TEST_SUITE_P(On, Conformance, ::testing::ValuesIn(transports()),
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
    return b_.headers.size() == total && a_.connection->writes_finished() == total;
  }));
  EXPECT_EQ(b_.headers, sent);
  EXPECT_EQ(a_.connection->writes_started(), total);
}

TEST_P(Conformance, ArmedConnectionWakesItsSleeper) {
  Sleeper sleeper;
  sleeper.watch(b_.connection->wake_fd(), true);
  std::atomic<uint32_t> sleepers = 0;
  for (size_t round = 1; round <= 3; ++round) {
    b_.connection->arm();
    b_.connection->poll(b_);
    sleeper.sleep(sleepers, 0s, [] { return false; });  // Uses up earlier edges.
    ASSERT_TRUE(a_.write_to(b_, {}, "wake"));
    const Nanos start = now();
    sleeper.sleep(sleepers, 60s, [] { return false; });
    ASSERT_LT(now() - start, 59s);
    ASSERT_TRUE(poll_until([&] { return b_.headers.size() == round; }));
  }
}

TEST_P(Conformance, WriteOutsideTheTargetFailsTheConnection) {
  ASSERT_TRUE(a_.write_to(b_, {{0, 16}}, "stray", 0, kBytes - 8));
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

TEST_P(Conformance, MalformedAddressIsRefused) {
  EXPECT_ERROR(InvalidArgument, b_.transport->answer("nonsense"), "malformed");
}

}  // namespace
}  // namespace afdlink::test
