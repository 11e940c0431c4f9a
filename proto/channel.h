// Control connections. A frame is a FramePrefix, then that many bytes of JSON; descriptors travel with its first byte.
#pragma once

#include <deque>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "afdlink/base/event_loop.h"
#include "afdlink/base/fd.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

struct FramePrefix {
  static constexpr uint32_t kMagic = 0x6c646661;  // "afdl"

  uint32_t magic = kMagic;
  uint32_t format_version = 0;
  uint32_t bytes = 0;
  uint32_t descriptors = 0;
};

inline constexpr uint32_t kMaxFrameBytes = 4 << 20;
inline constexpr uint32_t kMaxFrameDescriptors = 3;
inline constexpr size_t kMaxUnsentBytes = 64 << 20;

// Messages over a stream socket, on an event loop. Either handler may destroy the channel; neither is called from
// `send`.
class Channel {
 public:
  // If it throws an Error, the peer gets that as a Refusal and the channel closes.
  using OnMessage = std::function<void(Message& message, std::vector<Fd>& descriptors)>;
  using OnClose = std::function<void(const std::string& reason)>;

  Channel(EventLoop& loop, Fd socket, OnMessage on_message, OnClose on_close);

  void send(const Message& message, std::initializer_list<int> descriptors = {});
  int socket() const { return socket_.get(); }

 private:
  struct Frame {
    std::string bytes;
    std::vector<Fd> descriptors;
  };

  void read();
  bool receive();
  bool deliver_one();
  void flush();

  Fd socket_;
  Watch watch_;
  OnMessage on_message_;
  OnClose on_close_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  std::string received_;
  std::deque<Fd> received_descriptors_;
  std::deque<Frame> unsent_;
  size_t unsent_bytes_ = 0;
  std::string closed_because_;
};

// Hands each connection that arrives on a listening socket to a callback.
class Acceptor {
 public:
  Acceptor(EventLoop& loop, Fd listener, std::function<void(Fd)> on_connection);
  const Fd& listener() const { return listener_; }

 private:
  void accept();

  Fd listener_;
  Watch watch_;
  std::function<void(Fd)> on_connection_;
  bool starved_ = false;  // Out of descriptors: the listener stays readable, so only `retry_` looks at it.
  Ticker retry_;
};

// For a visitor: refuses any message that has no handler of its own.
inline constexpr auto kUnexpected = [](const auto& /*message*/) { throw InvalidArgument("unexpected message"); };

}  // namespace afdlink
