// The Network of Unix and TCP sockets. A frame is a FramePrefix, then that many bytes of JSON; descriptors travel with
// its first byte.
#pragma once

#include <array>
#include <future>
#include <map>

#include "afdlink/base/event_loop.h"
#include "afdlink/base/socket.h"
#include "afdlink/proto/cipher.h"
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

inline constexpr size_t kMaxHandshakes = 256;  // Under way on one listener. One more ends the oldest.

// Throws InvalidArgument, saying how to make a secret, if there is none and the address is not on loopback.
void require_secret(const Address& address, const Ciphers& ciphers);

struct SocketOptions {
  Ciphers ciphers;
  std::optional<Address> from;                                               // See dial_tcp.
  std::function<void(const std::string&)> warn = [](const std::string&) {};  // Of each caller that is turned away.
};

class SocketNetwork final : public Network {
 public:
  explicit SocketNetwork(SocketOptions options = {}) : options_(std::move(options)) {}

  EventLoop& loop() { return loop_; }

  std::unique_ptr<Channel> dial(Scope scope, const std::string& address) override;
  Listener listen(Scope scope, const std::string& address,
                  std::function<void(std::unique_ptr<Channel>)> on_channel) override;
  Subscription every(Nanos period, Callback callback) override;
  Subscription when_signalled(int eventfd, Callback callback) override;
  uint64_t refusals(Scope scope) const override { return refusals_[static_cast<size_t>(scope)]; }

 private:
  struct Lookup {
    std::shared_future<Address> latest;  // That has ended.
    std::future<Address> next;
    Nanos started{};
  };

  // Waits only for a name's first look-up. Later ones run behind the loop's back, since a daemon redials at every tick.
  Address resolve(const std::string& address);

  const SocketOptions options_;
  std::map<std::string, Lookup> lookups_;
  std::array<uint64_t, 2> refusals_{};
  EventLoop loop_;
};

}  // namespace afdlink
