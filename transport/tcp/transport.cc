// Sets TCP connections up. The offering side has one data port, and admits whoever shows the token of an open offer.
#include "afdlink/transport/tcp/transport.h"

#include <sys/socket.h>

#include <list>
#include <map>
#include <sstream>

#include "afdlink/base/random.h"
#include "afdlink/base/socket.h"
#include "afdlink/transport/tcp/connection.h"

namespace afdlink {
namespace {

class DataPort {
 public:
  explicit DataPort(const TransportOptions& options)
      : listener_(listen_tcp(Address(options.listen.text()))),
        address_(HostPort{options.advertise.empty() ? options.listen.host : options.advertise,
                          Address::local(listener_.get()).port()}
                     .text()),
        warn_(options.warn) {}

  const std::string& address() const { return address_; }
  uint64_t refusals() const { return refusals_; }

  // Whoever shows the token is put in `socket`.
  void expect(uint64_t token, Fd& socket) { expected_[token] = &socket; }
  void forget(uint64_t token) { expected_.erase(token); }

  void admit() {
    for (size_t i = 0; i < kMaxCallers; ++i) {
      Fd socket = accept_connection(listener_);
      if (!socket) break;
      std::string from = Address::remote(socket.get()).text();
      callers_.push_back({std::move(socket), std::move(from), now() + kTokenTimeout});
    }
    std::erase_if(callers_, [this](Caller& caller) { return hear(caller); });
    for (; callers_.size() > kMaxCallers; callers_.pop_front()) refuse(callers_.front(), "too many others are waiting");
  }

 private:
  static constexpr size_t kMaxCallers = 256;  // That have yet to show a token.
  static constexpr Nanos kTokenTimeout = 5s;

  struct Caller {
    Fd socket;
    std::string from;
    Nanos deadline;
    uint64_t token = 0;
    size_t received = 0;
  };

  // Returns whether it is done with the caller.
  bool hear(Caller& caller) {
    const ssize_t bytes = ::recv(caller.socket.get(), reinterpret_cast<char*>(&caller.token) + caller.received,
                                 sizeof caller.token - caller.received, 0);
    const bool open = bytes > 0 || (bytes < 0 && errno == EAGAIN);
    if (bytes > 0) caller.received += bytes;
    if (caller.received < sizeof caller.token) {
      if (open && now() < caller.deadline) return false;
      refuse(caller, "it showed no token");
    } else if (const auto offer = expected_.extract(caller.token)) {
      *offer.mapped() = std::move(caller.socket);
    } else {
      refuse(caller, "its token is not one that was handed out");
    }
    return true;
  }

  void refuse(const Caller& caller, const char* reason) {
    ++refusals_;
    warn_(fmt::format("refused {} on the data port: {}", caller.from, reason));
  }

  const Fd listener_;
  const std::string address_;
  const std::function<void(const std::string&)> warn_;
  uint64_t refusals_ = 0;
  std::map<uint64_t, Fd*> expected_;
  std::list<Caller> callers_;  // Oldest first.
};

class OfferedConnection final : public TcpConnection {
 public:
  explicit OfferedConnection(DataPort& port) : port_(port) { port_.expect(token_, socket_); }
  ~OfferedConnection() override { port_.forget(token_); }

  std::string address() const override { return fmt::format("{} {}", port_.address(), token_); }
  void confirm(const std::string& /*answer*/) override {}
  bool ready() override {
    if (!socket_) port_.admit();
    return static_cast<bool>(socket_);
  }

 private:
  DataPort& port_;
  const uint64_t token_ = random_id();
};

class AnsweredConnection final : public TcpConnection {
 public:
  AnsweredConnection(const std::string& offer, const Address& from) {
    if (!(std::istringstream(offer) >> peer_ >> token_)) throw InvalidArgument("the peer's TCP address is malformed");
    socket_ = dial_tcp(Address(peer_), from);
  }

  std::string address() const override { return Address::local(socket_.get()).text(); }
  void confirm(const std::string& /*answer*/) override {}
  bool ready() override {
    if (token_ != 0 && ::send(socket_.get(), &token_, sizeof token_, MSG_NOSIGNAL) == sizeof token_) token_ = 0;
    if (token_ != 0 && errno != EAGAIN)
      throw Unavailable("cannot connect to the data port {}: {}", peer_, errno_text());
    return token_ == 0;
  }

 private:
  std::string peer_;
  uint64_t token_ = 0;  // Zero once it is sent.
};

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(const TransportOptions& options) : from_(options.listen.host, 0), port_(options) {}

  std::string name() const override { return "tcp"; }
  std::vector<Rail> rails() const override { return {{port_.address()}}; }
  uint64_t refusals() const override { return port_.refusals(); }
  void maintain() override { port_.admit(); }

  std::unique_ptr<Connection> offer(RailMask /*rails*/) override { return std::make_unique<OfferedConnection>(port_); }
  std::unique_ptr<Connection> answer(const std::string& offer) override {
    return std::make_unique<AnsweredConnection>(offer, from_);
  }

 private:
  std::unique_ptr<Region> add_host_region(int memfd, uint64_t bytes, Region::Use use, RailMask /*near*/) override {
    return std::make_unique<TcpRegion>(memfd, bytes, use);
  }

  const Address from_;
  DataPort port_;
};

}  // namespace

std::unique_ptr<Transport> open_tcp(const TransportOptions& options) { return std::make_unique<TcpTransport>(options); }

}  // namespace afdlink
