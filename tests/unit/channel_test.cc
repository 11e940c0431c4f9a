#include "afdlink/proto/socket_channel.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "afdlink/base/socket.h"
#include "afdlink/base/waiting.h"
#include "afdlink/proto/block.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::HasSubstr;

class Channels : public ::testing::Test {
 protected:
  Channels() {
    std::array<int, 2> ends{};
    checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), "create a socket pair");
    far_ = Fd(ends[0]);
    near_.emplace(loop_, Fd(ends[1]))
        .open(
            [this](const Message& message, std::vector<Fd>& descriptors) {
              received_.emplace_back(message, descriptors.size());
              if (std::holds_alternative<Attached>(message)) loop_.stop();
            },
            [this](const std::string& reason) {
              closed_because_ = reason;
              near_.reset();
              loop_.stop();
            });
  }

  // Returns why the channel closed.
  std::string feed(FramePrefix prefix, const std::string& text) {
    const std::string frame = std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix) + text;
    EXPECT_EQ(::write(far_.get(), frame.data(), frame.size()), frame.size());
    loop_.run();
    return closed_because_;
  }

  std::string feed(const std::string& text) {
    return feed({.format_version = kFormatVersion, .bytes = static_cast<uint32_t>(text.size())}, text);
  }

  EventLoop loop_;
  Fd far_;
  std::optional<SocketChannel> near_;
  std::vector<std::pair<Message, size_t>> received_;
  std::string closed_because_;
};

TEST_F(Channels, KeepDescriptorsWithTheirMessagesPastAFullSocket) {
  SocketChannel sender(loop_, std::move(far_));
  const Fd fd = create_eventfd();
  const std::string text = "\"é\"" + std::string(1 << 20, 'x');
  sender.send(Release{UINT64_MAX}, {fd.get()});
  sender.send(Trouble{text});
  sender.send(Attached{}, {fd.get(), fd.get()});
  loop_.run();
  ASSERT_EQ(received_.size(), 3);
  EXPECT_EQ(std::get<Release>(received_[0].first).incarnation, UINT64_MAX);
  EXPECT_EQ(std::get<Trouble>(received_[1].first).text, text);
  EXPECT_EQ(std::tuple(received_[0].second, received_[1].second, received_[2].second), std::tuple(1, 0, 2));
}

TEST_F(Channels, RefuseAnotherVersionNamingBoth) {
  EXPECT_THAT(feed({.format_version = 99}, ""),
              HasSubstr(fmt::format("version 99, and this program has {}", kFormatVersion)));
}

TEST_F(Channels, HangUpOnAPeerThatLetsDescriptorsPileUp) {
  rlimit files{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &files), 0);
  files.rlim_cur = files.rlim_max;  // As the daemons do.
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &files), 0);
  const Fd fd = create_eventfd();
  near_->send(Trouble{std::string(1 << 20, 'x')});  // Fills the socket.
  for (size_t i = 0; i <= kMaxUnsentDescriptors; ++i) near_->send(Attached{}, {fd.get()});
  loop_.run();
  EXPECT_THAT(closed_because_, HasSubstr("does not read"));
}

TEST_F(Channels, RefuseAnotherProtocol) { EXPECT_THAT(feed({.magic = 0x20544547}, ""), HasSubstr("does not speak")); }

TEST_F(Channels, RefuseAHugeFrameBeforeItArrives) {
  EXPECT_THAT(feed({.format_version = kFormatVersion, .bytes = UINT32_MAX}, ""), HasSubstr("4194304"));
}

TEST_F(Channels, RefuseBytesThatAreNotJson) { EXPECT_THAT(feed("{\"type\":\xff"), HasSubstr("malformed")); }

TEST_F(Channels, RefuseDeepNesting) { EXPECT_THAT(feed(std::string(10000, '[')), HasSubstr("nesting is 9")); }

TEST_F(Channels, RefuseAMissingField) { EXPECT_THAT(feed(R"({"type":"release"})"), HasSubstr("malformed")); }

TEST_F(Channels, RefuseDescriptorsThatNeverCame) {
  const std::string text = encode(Attached{});
  EXPECT_THAT(
      feed({.format_version = kFormatVersion, .bytes = static_cast<uint32_t>(text.size()), .descriptors = 1}, text),
      HasSubstr("descriptors"));
}

// The socket's end and the process's are reported together, and the second is still queued when the first has been
// acted on. It then reaches whichever watch is made next.
TEST_F(Channels, ExitOfOneProcessDoesNotEndTheNextCallersConnection) {
  const std::string path = fmt::format("{}channel-{}.sock", ::testing::TempDir(), ::getpid());
  const Fd listener = listen_unix(path);
  const pid_t child = checked(::fork(), "start a process");
  if (child == 0) {
    const Fd socket = dial_unix(path);
    await_fd(socket.get(), POLLIN, 60s);
    ::_exit(0);
  }
  ASSERT_TRUE(await_fd(listener.get(), POLLIN, 60s));
  std::optional<SocketChannel> first(std::in_place, loop_, accept_connection(listener)), next;
  first->follow_peer_process(loop_);
  const Fd caller = dial_unix(path);
  ::unlink(path.c_str());
  std::optional<Ticker> idle;
  first->open({}, [&](const std::string&) {
    first.reset();
    next.emplace(loop_, accept_connection(listener)).follow_peer_process(loop_);
    idle.emplace(loop_, 1ms, [&] { loop_.stop(); });
  });
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
  loop_.run();
  EXPECT_FALSE(await_fd(caller.get(), POLLIN, 0s));
}

}  // namespace
}  // namespace afdlink::test
