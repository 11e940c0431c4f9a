#include <sys/mman.h>
#include <sys/stat.h>

#include <thread>

#include "afdlink/proto/socket_network.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

const std::string kSecret(32, 's');

Ciphers ciphers_of(const std::string& secret, mode_t mode = 0600) {
  const Fd file(::memfd_create("secret", 0));
  checked(::write(file.get(), secret.data(), secret.size()) | ::fchmod(file.get(), mode), "write a secret");
  return secret.empty() ? Ciphers() : tls_with_secret(fmt::format("/proc/self/fd/{}", file.get()));
}

// A listener that echoes, on a thread of its own.
class Secrets : public ::testing::Test {
 protected:
  // Returns the echo, or why there was none.
  std::string call(const std::string& listeners, const std::string& callers, const std::string& text = "hello",
                   const char* address = "127.0.0.1:0") {
    SocketNetwork near(
        {.ciphers = ciphers_of(listeners), .warn = [&](const std::string& line) { warnings_.push_back(line); }});
    std::unique_ptr<Channel> accepted;
    const Network::Listener listener =
        near.listen(Network::Scope::kCluster, address, [&](std::unique_ptr<Channel> channel) {
          accepted = std::move(channel);
          EXPECT_EQ(accepted->peer_user(), ::geteuid());
          accepted->open([&](const Message& message, auto&) { accepted->send(message); },
                         [&](auto&) { accepted.reset(); });
        });
    std::thread thread([&] { near.loop().run(); });

    SocketNetwork far({ciphers_of(callers)});
    std::string outcome;
    const auto end = [&](const std::string& result) {
      if (outcome.empty()) outcome = result;
      far.loop().stop();
    };
    const std::unique_ptr<Channel> channel = far.dial(Network::Scope::kCluster, listener.address);
    channel->open(
        [&](const Message& message, auto&) {
          const auto* refusal = std::get_if<Refusal>(&message);
          end(refusal != nullptr ? refusal->reason : std::get<Trouble>(message).text);
        },
        end);
    channel->send(Trouble{text});
    far.loop().run();
    near.loop().stop();
    thread.join();
    return outcome;
  }

  std::vector<std::string> warnings_;
};

TEST_F(Secrets, SameOneCarriesLongMessagesWhateverItsNewline) {
  const std::string text(1 << 20, 'x');
  EXPECT_TRUE(call(kSecret + "\n", kSecret, text, "localhost:0") == text);
  EXPECT_THAT(warnings_, IsEmpty());
}

TEST_F(Secrets, AreNotNeededOnIpv6Loopback) { EXPECT_EQ(call("", "", "hello", "[::1]:0"), "hello"); }

TEST_F(Secrets, WrongOneIsRefusedAndBothEndsSayWhy) {
  EXPECT_THAT(call(kSecret, kSecret + "!"), HasSubstr("do not have the same secret"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("do not have the same secret")));
}

TEST_F(Secrets, MissingOneIsRefusedAtEitherEnd) {
  EXPECT_THAT(call(kSecret, ""), HasSubstr("only one end has a secret"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("refused 127.0.0.1:")));
  EXPECT_THAT(call("", kSecret), HasSubstr("only one end has a secret"));
}

TEST_F(Secrets, MustBeLongAndPrivate) {
  EXPECT_ERROR(InvalidArgument, ciphers_of("short" + std::string(40, '\n')), "32 to 4096 bytes", "/dev/urandom");
  EXPECT_ERROR(InvalidArgument, ciphers_of(std::string(4097, 's')), "32 to 4096 bytes");
  EXPECT_ERROR(InvalidArgument, ciphers_of(kSecret, 0644), "chmod o=");
}

TEST_F(Secrets, HideWhatIsSaidAndNoticeAChangedByte) {
  const Ciphers ciphers = ciphers_of(kSecret);
  const std::unique_ptr<Cipher> caller = ciphers(true);
  const std::unique_ptr<Cipher> listener = ciphers(false);
  std::string plain;
  listener->decrypt(caller->take_output(), plain);
  caller->decrypt(listener->take_output(), plain);
  listener->decrypt(caller->take_output(), plain);
  ASSERT_TRUE(caller->established() && listener->established());
  caller->encrypt("a token");
  std::string wire = caller->take_output();
  EXPECT_EQ(wire.find("token"), std::string::npos);
  wire.back() ^= 1;
  EXPECT_ERROR(Unavailable, listener->decrypt(wire, plain), "corrupt");
  EXPECT_THAT(plain, IsEmpty());
}

}  // namespace
}  // namespace afdlink::test
