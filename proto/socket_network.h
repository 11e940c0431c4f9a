// The Network of Unix and TCP sockets. A frame is a FramePrefix, then that many bytes of JSON; descriptors travel with
// its first byte.
#pragma once

#include "afdlink/base/event_loop.h"
#include "afdlink/base/socket.h"
#include "afdlink/proto/network.h"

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
inline constexpr size_t kMaxUnsentBytes = 16 << 20;
inline constexpr size_t kMaxUnsentDescriptors = 1024;  // Each may keep a dead rank's memory alive.

class SocketNetwork final : public Network {
 public:
  // TCP connections are made from `host`.
  explicit SocketNetwork(std::string host = kLoopback) : host_(std::move(host)) {}

  EventLoop& loop() { return loop_; }

  std::unique_ptr<Channel> dial(Scope scope, const std::string& address) override;
  Listener listen(Scope scope, const std::string& address,
                  std::function<void(std::unique_ptr<Channel>)> on_channel) override;
  Subscription every(Nanos period, Callback callback) override;
  Subscription when_signalled(int eventfd, Callback callback) override;

 private:
  const std::string host_;
  EventLoop loop_;
};

}  // namespace afdlink
