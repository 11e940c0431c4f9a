#include "afdlink/proto/socket_network.h"

#include <arpa/inet.h>
#include <sys/eventfd.h>

#include <list>
#include <thread>

#include "afdlink/base/socket.h"
#include "afdlink/proto/socket_channel.h"

namespace afdlink {
namespace {

class Acceptor {
 public:
  // Removes `path`, unless it is empty, when it is destroyed.
  Acceptor(EventLoop& loop, Fd listener, std::string path, std::function<void(Fd)> on_connection)
      : listener_(std::move(listener)),
        path_(std::move(path)),
        watch_(loop, listener_.get()),
        on_connection_(std::move(on_connection)),
        retry_(loop, 500ms, [this] {
          if (starved_) accept();
        }) {
    watch_.when_readable([this] { accept(); });
  }

  ~Acceptor() { ::unlink(path_.c_str()); }

 private:
  void accept() {
    Fd socket = accept_connection(listener_);
    starved_ = !socket && (errno == EMFILE || errno == ENFILE);
    if (!starved_) watch_.when_readable([this] { accept(); });
    if (socket) on_connection_(std::move(socket));
  }

  Fd listener_;
  std::string path_;
  Watch watch_;
  std::function<void(Fd)> on_connection_;
  bool starved_ = false;  // Out of descriptors: the listener stays readable, so only `retry_` looks at it.
  Ticker retry_;
};

// Holds accepted connections until they have proved that they know the secret.
class Gate {
 public:
  using OnChannel = std::function<void(std::unique_ptr<Channel>)>;

  Gate(EventLoop& loop, const SocketOptions& options, uint64_t& refusals, OnChannel on_channel)
      : loop_(loop),
        options_(options),
        refusals_(refusals),
        on_channel_(std::move(on_channel)),
        ticker_(loop, 500ms, [this] {
          while (!callers_.empty() && now() >= callers_.front().deadline)
            refuse(callers_.begin(), "it did not finish a handshake in time");
        }) {}

  void admit(Fd socket) {
    if (callers_.size() == kMaxHandshakes) refuse(callers_.begin(), "too many others are waiting");
    std::string from = Address::remote(socket.get()).text();
    const auto caller = callers_.insert(
        callers_.end(), {std::make_unique<SocketChannel>(loop_, std::move(socket), options_.ciphers(false)),
                         std::move(from), now() + kHelloTimeout});
    caller->channel->authenticate(
        [this, caller] {
          caller->channel->count_refusals(refusals_);
          std::unique_ptr<Channel> channel = std::move(caller->channel);
          callers_.erase(caller);
          on_channel_(std::move(channel));
        },
        [this, caller](const std::string& reason) { refuse(caller, reason); });
  }

 private:
  struct Caller {
    std::unique_ptr<SocketChannel> channel;
    std::string from;
    Nanos deadline;
  };

  void refuse(std::list<Caller>::iterator caller, const std::string& reason) {
    ++refusals_;
    options_.warn(fmt::format("refused {}: {}", caller->from, reason));
    callers_.erase(caller);
  }

  EventLoop& loop_;
  const SocketOptions& options_;
  uint64_t& refusals_;
  const OnChannel on_channel_;
  std::list<Caller> callers_;  // Oldest first.
  Ticker ticker_;
};

class EventReader {
 public:
  EventReader(EventLoop& loop, int eventfd, Callback callback)
      : eventfd_(eventfd), watch_(loop, eventfd), callback_(std::move(callback)) {
    await();
  }

 private:
  void await() {
    watch_.when_readable([this] {
      eventfd_t count = 0;
      ::eventfd_read(eventfd_, &count);
      await();
      callback_();
    });
  }

  int eventfd_;
  Watch watch_;
  Callback callback_;
};

}  // namespace

void require_secret(const Address& address, const Ciphers& ciphers) {
  if (ciphers || address.is_loopback()) return;
  throw InvalidArgument(
      "{} is not on loopback, so the cluster needs a secret. Make one with {}, copy it to every node, and pass it with "
      "--secret-file",
      address.host(), kMakeSecret);
}

Address SocketNetwork::resolve(const std::string& address) {
  const std::string host = HostPort::parse(address).host;
  if (in_addr parsed{}; host.find(':') != std::string::npos || ::inet_pton(AF_INET, host.c_str(), &parsed) == 1) {
    return Address(address);
  }
  Lookup& lookup = lookups_[address];
  if (!lookup.next.valid() && (!lookup.latest.valid() || now() - lookup.started >= 1s)) {
    std::packaged_task<Address()> task([address] { return Address(address); });
    lookup.next = task.get_future();
    lookup.started = now();
    std::thread(std::move(task)).detach();  // It owns all that it uses, and a look-up cannot be cancelled.
  }
  if (lookup.next.valid() && (!lookup.latest.valid() || lookup.next.wait_for(0s) == std::future_status::ready)) {
    lookup.latest = lookup.next.share();
  }
  return lookup.latest.get();
}

std::unique_ptr<Channel> SocketNetwork::dial(Scope scope, const std::string& address) {
  if (scope == Scope::kNode) return std::make_unique<SocketChannel>(loop_, dial_unix(address));
  const Address target = resolve(address);
  require_secret(target, options_.ciphers);
  return std::make_unique<SocketChannel>(loop_, dial_tcp(target, options_.from),
                                         options_.ciphers ? options_.ciphers(true) : nullptr);
}

Network::Listener SocketNetwork::listen(Scope scope, const std::string& address,
                                        std::function<void(std::unique_ptr<Channel>)> on_channel) {
  const bool local = scope == Scope::kNode;
  if (!local) require_secret(resolve(address), options_.ciphers);
  Fd listener = local ? listen_unix(address) : listen_tcp(resolve(address));
  std::string chosen = local ? address : Address::local(listener.get()).text();
  uint64_t& refusals = refusals_[static_cast<size_t>(scope)];
  const auto gate =
      !local && options_.ciphers ? std::make_shared<Gate>(loop_, options_, refusals, on_channel) : nullptr;
  const auto on_connection = [this, local, gate, &refusals, on_channel = std::move(on_channel)](Fd socket) {
    if (gate) return gate->admit(std::move(socket));
    auto channel = std::make_unique<SocketChannel>(loop_, std::move(socket));
    channel->count_refusals(refusals);
    if (local) channel->follow_peer_process(loop_);
    on_channel(std::move(channel));
  };
  return {std::move(chosen),
          std::make_shared<Acceptor>(loop_, std::move(listener), local ? address : "", on_connection)};
}

Subscription SocketNetwork::every(Nanos period, Callback callback) {
  return std::make_shared<Ticker>(loop_, period, std::move(callback));
}

Subscription SocketNetwork::when_signalled(int eventfd, Callback callback) {
  return std::make_shared<EventReader>(loop_, eventfd, std::move(callback));
}

}  // namespace afdlink
