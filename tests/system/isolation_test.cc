// What a faulty or hostile client of a node's daemons cannot do.
#include <grp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <deque>
#include <filesystem>
#include <random>

#include "afdlink/proto/block.h"
#include "afdlink/proto/query.h"
#include "afdlink/proto/sessions.h"
#include "afdlink/proto/socket_network.h"
#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Speaks the protocol without the client library.
class RawClient {
 public:
  RawClient(Network::Scope scope, const std::string& address) : channel(network_.dial(scope, address)) {
    channel->open(
        [this](const Message& message, std::vector<Fd>& fds) {
          if (const auto* refusal = std::get_if<Refusal>(&message)) answer_ = refusal->reason;
          if (std::holds_alternative<Attached>(message)) {
            answer_ = "attached";
            descriptors = std::move(fds);
          }
          if (!answer_.empty()) network_.loop().stop();
        },
        [this](const std::string&) { network_.loop().stop(); });
  }

  // Runs until it is attached or refused.
  std::string answer() {
    network_.loop().run();
    return answer_;
  }

 private:
  SocketNetwork network_;
  std::string answer_;

 public:
  std::unique_ptr<Channel> channel;
  std::vector<Fd> descriptors;
};

class Isolation : public ClusterTest {
 protected:
  RawClient client() { return {Network::Scope::kNode, socket(Role::kAttention)}; }

  void expect_an_exchange_works() {
    const Group group = small_group();
    Attention a = attention(group);
    Ffn f = ffn(group);
    const Handle handle = send(a, {1});
    echo_one(f);
    EXPECT_EQ(first_reply(a, handle), Numbers{1});
  }

  const Claim claim_{resolved(small_group()), Role::kAttention, 0, 12345};
  const OutboxLayout layout_ = outbox_layout(claim_.group, Role::kAttention);
  const Fd control_ = ControlArea::create(layout_);
  const Fd outbox_ = create_shared_memory("test", layout_.outbox_bytes());
};
FOR_EACH_TOPOLOGY(Isolation);

TEST_P(Isolation, BadMemoryIsRefused) {
  const auto answer_to = [&](std::initializer_list<int> descriptors) {
    RawClient raw = client();
    raw.channel->send(claim_, descriptors);
    return raw.answer();
  };
  const Fd unsealed(::memfd_create("test", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(unsealed.get(), static_cast<off_t>(layout_.outbox_bytes())), 0);
  EXPECT_THAT(answer_to({control_.get()}), HasSubstr("descriptors is 1"));
  EXPECT_THAT(answer_to({control_.get(), unsealed.get()}), HasSubstr("sealed"));
  EXPECT_THAT(answer_to({create_eventfd().get(), outbox_.get()}), HasSubstr("sealed"));
  EXPECT_THAT(answer_to({control_.get(), create_shared_memory("test", 64).get()}), HasSubstr("has 64 bytes"));
  EXPECT_THAT(answer_to({outbox_.get(), outbox_.get()}), HasSubstr("format version 0, and this program has 1"));
  expect_an_exchange_works();
}

TEST_P(Isolation, ScribblingOverItsOwnMemoryHarmsNobody) {
  Ffn reader = ffn(claim_.group);
  RawClient raw = client();
  raw.channel->send(claim_, {control_.get(), outbox_.get()});
  ASSERT_EQ(raw.answer(), "attached");
  wait_ready(reader);
  // It can neither hide the poller's sleep from others, nor make anyone block on its eventfd.
  EXPECT_ERROR(Unavailable, Mapping(raw.descriptors[0].get(), 0, 64, Access::kWrite), "not permitted");
  const int doorbell = raw.descriptors[1].get();

  const ControlArea control(control_.get(), layout_, Access::kWrite);
  const Mapping outbox(outbox_.get(), 0, layout_.outbox_bytes(), Access::kWrite);
  std::mt19937_64 random(1);
  const auto value = [&] { return random() % 4 == 0 ? random() : random() % 10; };
  int served = 0;
  for (int i = 1; i <= 600; ++i) {
    Header header{{.sequence = uint64_t{1} * i,
                   .incarnation = claim_.incarnation,
                   .ranks = 1,
                   .posted_ns = static_cast<int64_t>(value())}};
    header.count = value();
    header.payload_bytes = value() * 1000;
    header.kind = static_cast<Kind>(random() % 5);
    header.detail_words = random() % (Header::kMaxDetailWords + 1);
    std::ranges::generate(header.detail, value);
    std::generate_n(reinterpret_cast<uint16_t*>(outbox.data()), 64, [&] { return random() % 2 * value(); });
    std::generate_n(control.row_readers(0), layout_.rows_per_block, value);
    control.slot(0).publish(header);
    control.head().bell.sleepers = value();
    ++control.head().publications;
    signal_eventfd(doorbell);
    try {
      Batch batch = reader.receive({.timeout = 1ms});
      reader.fail(batch, "seen");
      ++served;
    } catch (const Timeout&) {  // It was not a valid request.
    }
  }
  EXPECT_GT(served, 0);
  ASSERT_EQ(::fcntl(doorbell, F_SETFL, 0), 0);
  uint64_t count = 0;
  ASSERT_EQ(::read(doorbell, &count, sizeof count), sizeof count);
  count = UINT64_MAX - 1;
  ASSERT_EQ(::write(doorbell, &count, sizeof count), sizeof count);
  expect_an_exchange_works();
}

TEST_P(Isolation, SilentConnectionsAreDropped) {
  RawClient to_server = client();
  RawClient to_scheduler(Network::Scope::kCluster, cluster().scheduler_address());
  EXPECT_THAT(to_server.answer(), HasSubstr("hello within 5 s"));
  EXPECT_THAT(to_scheduler.answer(), HasSubstr("hello within 5 s"));
}

TEST(MemoryLimit, CountsAUsersRanksAndTheirMirrors) {
  const LocalCluster cluster(
      {.executable = AFDLINK_EXECUTABLE, .transport = "tcp", .server_flags = {"--memory-per-user=3M"}});
  const Group group{.name = "g", .attention_ranks = 2, .hidden = 1, .max_tokens = 1, .stages = 8};
  const Attention first(group, 0, {cluster.sockets()[0]});
  EXPECT_ERROR(Unavailable, Attention(group, 1, {cluster.sockets()[0]}), "--memory-per-user is 3145728");
}

class Stranger : public Isolation {
 protected:
  void SetUp() override {
    if (::geteuid() != 0) GTEST_SKIP() << "only root can act as another user";
    ASSERT_EQ(::chmod(std::filesystem::path(socket(Role::kAttention)).parent_path().c_str(), 0755), 0);
    ASSERT_EQ(::chmod(socket(Role::kAttention).c_str(), 0666), 0);
  }

  // Forks now, and runs `body` as another user once `go` is called. Its failed expectations fail the test.
  void prepare(const std::function<void()>& body) {
    process_.emplace([&] {
      await_fd(start_.get(), POLLIN, 60s);
      checked(::setgroups(0, nullptr) | ::setgid(65534) | ::setuid(65534), "become another user");
      body();
      if (HasFailure()) throw Unavailable("an expectation failed");
    });
  }

  void go() {
    signal_eventfd(start_.get());
    EXPECT_EQ(process_->exit_status(120s), 0);
  }

 private:
  const Fd start_ = create_eventfd();
  std::optional<ChildProcess> process_;
};
INSTANTIATE_TEST_SUITE_P(On, Stranger, ::testing::Values("tcp"), [](const auto& test) { return test.param; });

TEST_P(Stranger, CannotJoinSeeOrDrainAnotherUsersGroupOrPoseAsAServer) {
  Group group = small_group(1, 2);
  group.moe = Moe{.experts = 1, .topk = 1, .placement = {{0}, {0}}};
  const std::string scheduler = cluster().scheduler_address();
  prepare([&] {
    EXPECT_ERROR(Unavailable, attention(group), "belongs to user 0");
    EXPECT_ERROR(Unavailable, Attention(group, 0, {.socket = socket(Role::kAttention), .for_user = 0}), "for another");
    EXPECT_THAT(query_scheduler(scheduler).groups, IsEmpty());
    EXPECT_ERROR(Unavailable, query_scheduler(scheduler, Drain{group.name, 0}), "no FFN rank of yours");
    EXPECT_ERROR(Unavailable, query_scheduler(scheduler, Node{.name = "impostor"}), "the scheduler's user");

    Group own = group;
    own.name = "the stranger's";
    const Attention allowed = attention(own);
    EXPECT_EQ(query_scheduler(scheduler).groups.at(0).user, 65534);
  });
  const std::array owners{ffn(group, 0), ffn(group, 1)};
  go();
}

TEST_P(Stranger, HasLimitsOnConnectionsAndMessages) {
  prepare([&] {
    {
      RawClient flooder = client();
      for (int i = 0; i < 3 * kMaxMessagesPerSecond; ++i) flooder.channel->send(Heartbeat{});
      EXPECT_THAT(flooder.answer(), HasSubstr("1000 messages a second"));
    }
    std::deque<Fd> idle;
    while (std::ssize(idle) < kMaxConnectionsPerUser) idle.push_back(dial_unix(socket(Role::kAttention)));
    EXPECT_THAT(client().answer(), HasSubstr("512 for each user"));
  });
  go();
  expect_an_exchange_works();
}

}  // namespace
}  // namespace afdlink::test
