#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <thread>

#include "afdlink/base/cpu_claim.h"
#include "afdlink/base/memory.h"
#include "afdlink/base/paths.h"
#include "afdlink/base/socket.h"
#include "afdlink/base/waiting.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Step = Pacer::Step;

constexpr Nanos kStart = 1000s;

// Quick yields, until the pacer asks for a census.
void yield_until_census(Pacer& pacer, int64_t context_switches) {
  while (!pacer.yielded(kStart, kStart)) {
  }
  pacer.census(context_switches);
}

TEST(Pacer, PollsBareOnlyWhileNobodyTakesUpItsYields) {
  Pacer pacer;
  EXPECT_EQ(pacer.next(kStart, kStart), Step::kYield);
  yield_until_census(pacer, 10);
  yield_until_census(pacer, 20);
  EXPECT_EQ(pacer.next(kStart, kStart), Step::kYield);
  yield_until_census(pacer, 20);
  EXPECT_EQ(pacer.next(kStart, kStart), Step::kPoll);
  EXPECT_EQ(pacer.next(kStart, kStart + Pacer::kProbeEvery), Step::kYield);
  yield_until_census(pacer, 21);
  EXPECT_EQ(pacer.next(kStart, kStart), Step::kYield);
}

TEST(Pacer, SleepsWhenIdle) { EXPECT_EQ(Pacer().next(kStart, kStart + Pacer::kIdleAfter), Step::kSleep); }

TEST(Pacer, SleepsBesideACpuBoundTaskForLongerEachTime) {
  Pacer pacer;
  Nanos time = kStart;
  for (const Nanos crowded : {2ms, 4ms, 8ms}) {
    pacer.yielded(time, time + 3ms);
    time += 3ms + crowded;
    EXPECT_EQ(pacer.next(time - 1us, time - 1us), Step::kSleep);
    EXPECT_EQ(pacer.next(time, time), Step::kYield);
  }
  time += 1s;  // A lone hiccup much later starts afresh.
  pacer.yielded(time, time + 3ms);
  EXPECT_EQ(pacer.next(time + 5ms, time + 5ms), Step::kYield);
}

// The two threads sleep without a bound, so a lost wake-up would hang.
TEST(Bell, LosesNoWakeUp) {
  Bell bell{};
  std::atomic<int> turn = 0;
  const auto play = [&](int first) {
    for (int mine = first; mine < 20000; mine += 2) {
      while (!bell.sleep(3600s, [&] { return turn == mine; })) {
      }
      ++turn;
      bell.ring();
    }
  };
  std::thread other(play, 1);
  play(0);
  other.join();
  EXPECT_EQ(turn, 20000);
  EXPECT_EQ(bell.sleepers, 0);
}

class InFolder : public ::testing::Test {
 protected:
  InFolder() : folder_(::testing::TempDir() + "afdlink-XXXXXX") { EXPECT_NE(::mkdtemp(folder_.data()), nullptr); }
  ~InFolder() override { std::filesystem::remove_all(folder_); }

  std::string folder_;
};

class Claims : public InFolder {
 protected:
  CpuClaim scheduler(const std::string& cpus = "") const { return {{folder_, "scheduler", cpus}, cores_}; }
  CpuClaim server(const std::string& cpus = "") const { return {{folder_, "server a", cpus, 1, true}, cores_}; }

  std::vector<Core> cores_{{0, {0, 4}}, {2, {2, 6}}};  // Two cores of two threads.
};

TEST_F(Claims, AreDisjointInEitherOrderAndTheLateComerGoesWithout) {
  for (const bool scheduler_first : {true, false}) {
    const CpuClaim first = scheduler_first ? scheduler() : server();
    const CpuClaim second = scheduler_first ? server() : scheduler();
    EXPECT_THAT((scheduler_first ? first : second).cpus(), ElementsAre(0, 4));
    EXPECT_THAT((scheduler_first ? second : first).cpus(), ElementsAre(2, 6));
    EXPECT_THAT(server().cpus(), IsEmpty());
  }
}

TEST_F(Claims, OverlapThroughASiblingIsRefusedWithBothOwners) {
  const CpuClaim held = scheduler("2");
  EXPECT_THAT(held.cpus(), ElementsAre(2));
  EXPECT_ERROR(Unavailable, server("0,6"), "server a (pid", "CPU 6", "scheduler (pid");
  EXPECT_THAT(server().cpus(), ElementsAre(0, 4));
}

TEST_F(Claims, StayInsideTheCpuset) { EXPECT_ERROR(InvalidArgument, server("0-1"), "CPU 1 is outside the cpuset"); }

TEST(CpuList, ParsesAndRefuses) {
  EXPECT_THAT(parse_cpu_list("0-2,8"), ElementsAre(0, 1, 2, 8));
  EXPECT_EQ(format_cpu_list(std::array{8, 0, 1, 2}), "0-2,8");
  for (const char* bad : {"", "x", "2-", "-1", "3-1", "0-99999999999"}) {
    EXPECT_ERROR(InvalidArgument, parse_cpu_list(bad), "not a list") << bad;
  }
}

TEST_F(InFolder, StaleSocketIsReplacedAndALiveOneIsNot) {
  const std::string path = folder_ + "/server.sock";
  listen_unix(path);
  const Fd live = listen_unix(path);
  EXPECT_ERROR(Unavailable, listen_unix(path), "another server");
  EXPECT_ERROR(InvalidArgument, listen_unix(std::string(200, 'x')), "107");
}

TEST_F(InFolder, RuntimeDirectoryThatOthersCanWriteIsRefused) {
  ASSERT_EQ(::chmod(folder_.c_str(), 0777), 0);
  EXPECT_ERROR(Unavailable, prepare_runtime_dir(folder_), "others cannot write");
}

TEST(Addresses, TakeNamesAndBothFamilies) {
  EXPECT_EQ(Address("localhost:7447").text(), "127.0.0.1:7447");
  EXPECT_EQ(Address("[0:0::1]:80").text(), "[::1]:80");
  EXPECT_TRUE(Address("::1", 0).is_loopback() && Address("127.3.2.1", 0).is_loopback());
  EXPECT_TRUE(Address("::", 0).is_wildcard() && Address("0.0.0.0", 0).is_wildcard());
  EXPECT_FALSE(Address("::", 0).is_loopback() || Address("192.0.2.1", 0).is_loopback());
  for (const char* bad : {"", "7447", ":1", "127.0.0.1:", "127.0.0.1:65536", "127.0.0.1:1x", "::1:80", "[a]:1"}) {
    EXPECT_ERROR(InvalidArgument, HostPort::parse(bad), "HOST:PORT") << bad;
  }
}

TEST(SharedMemory, MustBeSealedAndLongEnough) {
  const Fd unsealed(::memfd_create("test", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(unsealed.get(), 4096), 0);
  EXPECT_ERROR(InvalidArgument, Mapping(unsealed.get(), 0, 4096, Access::kRead), "sealed");
  const Fd sealed = create_shared_memory("test", 4096);
  EXPECT_ERROR(InvalidArgument, Mapping(sealed.get(), 0, 4097, Access::kRead), "4096", "4097");
  EXPECT_ERROR(Unavailable, create_shared_memory("test", uint64_t{1} << 50), "1125899906842624 bytes");
}

}  // namespace
}  // namespace afdlink::test
