// Sets TCP connections up. The offering side listens on a port of its own, and admits whoever shows the offer's token.
#include "afdlink/transport/tcp/transport.h"

#include <poll.h>
#include <sys/socket.h>

#include <sstream>

#include "afdlink/base/random.h"
#include "afdlink/base/socket.h"
#include "afdlink/transport/tcp/connection.h"

namespace afdlink {
namespace {

// Each step waits only for packets that the peer has sent already.
constexpr Nanos kSetupTimeout = 1s;

class OfferedConnection final : public TcpConnection {
 public:
  explicit OfferedConnection(const std::string& host) : listener_(listen_tcp(host + ":0")) {}

  std::string address() const override { return fmt::format("{} {}", local_address(listener_), token_); }

  void confirm(const std::string& /*answer*/) override {
    const Nanos deadline = now() + kSetupTimeout;
    while (now() < deadline && await_fd(listener_.get(), POLLIN, deadline - now())) {
      Fd socket = accept_connection(listener_);
      uint64_t token = 0;
      if (socket && await_fd(socket.get(), POLLIN, deadline - now()) &&
          ::recv(socket.get(), &token, sizeof token, 0) == sizeof token && token == token_) {
        listener_ = {};
        return start(std::move(socket));
      }
    }
    throw Unavailable("the peer did not open its TCP data connection");
  }

 private:
  Fd listener_;
  uint64_t token_ = random_id();
};

class AnsweredConnection final : public TcpConnection {
 public:
  AnsweredConnection(const std::string& offer, const std::string& host) {
    std::string address;
    uint64_t token = 0;
    if (!(std::istringstream(offer) >> address >> token)) throw InvalidArgument("the peer's TCP address is malformed");
    Fd socket = dial_tcp(address, host);
    await_fd(socket.get(), POLLOUT, kSetupTimeout);
    if (::send(socket.get(), &token, sizeof token, MSG_NOSIGNAL) != sizeof token) {
      throw Unavailable("cannot connect to {}: {}", address, errno_text());
    }
    start(std::move(socket));
  }

  std::string address() const override { return {}; }
  void confirm(const std::string& /*answer*/) override {}
};

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(std::string host) : host_(std::move(host)) {}

  std::string name() const override { return "tcp"; }
  std::string description() const override { return "tcp on " + host_; }

  std::unique_ptr<Region> add_region(int fd, uint64_t bytes, Region::Use use) override {
    return std::make_unique<TcpRegion>(fd, bytes, use);
  }
  std::unique_ptr<Connection> offer() override { return std::make_unique<OfferedConnection>(host_); }
  std::unique_ptr<Connection> answer(const std::string& offer) override {
    return std::make_unique<AnsweredConnection>(offer, host_);
  }

 private:
  std::string host_;
};

}  // namespace

std::unique_ptr<Transport> open_tcp(const std::string& host) { return std::make_unique<TcpTransport>(host); }

}  // namespace afdlink
