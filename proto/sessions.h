// The connections that a daemon has accepted, within limits that keep one user from crowding the others out.
#pragma once

#include <algorithm>
#include <list>

#include "afdlink/proto/network.h"

namespace afdlink {

inline constexpr int kMaxConnections = 4096;
inline constexpr int kMaxConnectionsPerUser = 512;  // The operator has only the limit above.
inline constexpr int kMaxMessagesPerSecond = 1000;  // On one connection, for other users than the operator.

struct SessionBase {
  std::unique_ptr<Channel> channel;
  uid_t user = 0;
  Nanos age{};    // These two count in ticks.
  Nanos quiet{};  // Since its last message.
  int allowance = kMaxMessagesPerSecond;
};

// `Session` derives from SessionBase, and says with `introduced()` whether it has said hello.
template <typename Session>
class Sessions {
 public:
  using OnMessage = std::function<void(Session&, const Message&, std::vector<Fd>&)>;
  // Called once the session is out of the list, just before it is destroyed.
  using OnEnd = std::function<void(Session&, const std::string& reason)>;

  Sessions(OnMessage on_message, OnEnd on_end) : on_message_(std::move(on_message)), on_end_(std::move(on_end)) {}

  auto begin() { return list_.begin(); }
  auto end() { return list_.end(); }

  void accept(std::unique_ptr<Channel> channel) {
    const std::optional<uid_t> user = channel->peer_user();
    if (!user) return;
    const bool crowded =
        !is_operator(user) && std::ranges::count(list_, *user, &Session::user) >= kMaxConnectionsPerUser;
    if (crowded || std::ssize(list_) >= kMaxConnections) {
      return channel->send(
          Refusal{ErrorCode::kUnavailable, fmt::format("there are too many connections: the limit is {} in "
                                                       "all and {} for each user",
                                                       kMaxConnections, kMaxConnectionsPerUser)});
    }
    Session& session = list_.emplace_back();
    session.channel = std::move(channel);
    session.user = *user;
    session.channel->open(
        [this, &session](const Message& message, std::vector<Fd>& descriptors) {
          session.quiet = {};
          if (!is_operator(session.user) && --session.allowance < 0) {
            throw Unavailable("a connection may send {} messages a second", kMaxMessagesPerSecond);
          }
          on_message_(session, message, descriptors);
        },
        [this, &session](const std::string& reason) { drop(session, reason); });
  }

  void drop(Session& session, const std::string& reason) {
    std::list<Session> dropped;
    dropped.splice(dropped.end(), list_,
                   std::ranges::find_if(list_, [&](const Session& one) { return &one == &session; }));
    on_end_(session, reason);
  }

  void refuse(Session& session, const Refusal& refusal) {
    session.channel->send(refusal);
    drop(session, refusal.reason);
  }

  void tick() {
    for (auto next = list_.begin(); next != list_.end();) {
      Session& session = *next++;
      session.age += kTick;
      session.quiet += kTick;
      if (session.age % 1s == 0s) session.allowance = kMaxMessagesPerSecond;
      if (session.introduced() || session.age < kHelloTimeout) continue;
      refuse(session,
             {ErrorCode::kTimeout, fmt::format("a connection must say hello within {} s", kHelloTimeout / 1s)});
    }
  }

 private:
  const OnMessage on_message_;
  const OnEnd on_end_;
  std::list<Session> list_;
};

}  // namespace afdlink
