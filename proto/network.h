// All that the control side of a scheduler, a server or a rank needs from the world: channels that carry messages, and
// a clock that ticks. SocketNetwork is the real one; tests put the same code on a simulated one.
#pragma once

#include <sys/types.h>

#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "afdlink/base/clock.h"
#include "afdlink/base/fd.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

// Either handler may destroy the channel; neither is called from `send`.
class Channel {
 public:
  // If it throws an Error, the peer gets that as a Refusal and the channel closes.
  using OnMessage = std::function<void(const Message& message, std::vector<Fd>& descriptors)>;
  using OnClose = std::function<void(const std::string& reason)>;

  virtual ~Channel() = default;
  // A handler may call it again, to pass the channel on.
  virtual void open(OnMessage on_message, OnClose on_close) = 0;
  virtual void send(const Message& message, std::initializer_list<int> descriptors = {}) = 0;
  // Who owns the other end, as the kernel tells it; whoever knows the cluster's secret counts as this process's user.
  // For a dialled channel, ask once it has spoken.
  virtual std::optional<uid_t> peer_user() const = 0;
  // On a node: where the other end's process may run. Empty if that is not known.
  virtual std::vector<int> peer_cpus() const { return {}; }
};

// Its callback is called until it is destroyed.
using Subscription = std::shared_ptr<void>;

class Network {
 public:
  // An address is HOST:PORT, or for Scope::kNode a path.
  enum class Scope : uint8_t { kNode, kCluster };
  struct Listener {
    std::string address;  // With the port that was chosen.
    Subscription subscription;
  };

  virtual ~Network() = default;
  // A failure is thrown as Unavailable, or shows when the channel closes.
  virtual std::unique_ptr<Channel> dial(Scope scope, const std::string& address) = 0;
  virtual Listener listen(Scope scope, const std::string& address,
                          std::function<void(std::unique_ptr<Channel>)> on_channel) = 0;
  virtual Subscription every(Nanos period, std::function<void()> callback) = 0;
  virtual Subscription when_signalled(int eventfd, std::function<void()> callback) = 0;
  // How many callers its listeners, or their channels, have turned away.
  virtual uint64_t refusals(Scope /*scope*/) const { return 0; }
};

// Silence is counted in ticks of the listener's own loop rather than by the clock. A process that was frozen or starved
// has missed its ticks too, and so does not wake to find all of its peers silent.
inline constexpr Nanos kTick = 25ms;
inline constexpr int kTicksPerHeartbeat = 4;
inline constexpr Nanos kHelloTimeout = 5s;

// Daemons believe each other only if they run as the same user, or the other is root.
inline bool is_operator(std::optional<uid_t> user) { return user == ::geteuid() || user == uid_t{0}; }

// For a visitor: refuses any message that has no handler of its own.
inline constexpr auto kUnexpected = [](const auto& /*message*/) { throw InvalidArgument("unexpected message"); };

}  // namespace afdlink
