#include "afdlink/proto/socket_network.h"

#include <sys/eventfd.h>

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

std::unique_ptr<Channel> SocketNetwork::dial(Scope scope, const std::string& address) {
  return std::make_unique<SocketChannel>(loop_, scope == Scope::kNode ? dial_unix(address) : dial_tcp(address, host_));
}

Network::Listener SocketNetwork::listen(Scope scope, const std::string& address,
                                        std::function<void(std::unique_ptr<Channel>)> on_channel) {
  const bool local = scope == Scope::kNode;
  Fd listener = local ? listen_unix(address) : listen_tcp(address);
  std::string chosen = local ? address : local_address(listener);
  const auto on_connection = [this, local, on_channel = std::move(on_channel)](Fd socket) {
    auto channel = std::make_unique<SocketChannel>(loop_, std::move(socket));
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
