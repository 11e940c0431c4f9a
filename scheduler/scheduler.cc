#include "afdlink/scheduler/scheduler.h"

#include <spdlog/spdlog.h>

#include "afdlink/base/socket.h"

namespace afdlink {
namespace {

// Several of the servers' reconnection periods.
constexpr Nanos kTimeToReregister = 300ms;

}  // namespace

Scheduler::Scheduler(EventLoop& loop, const std::string& listen, const std::string& cpus)
    : loop_(loop),
      // No server can be waiting for a port that the system has yet to choose.
      membership_(cpus, listen.ends_with(":0") ? now() : now() + kTimeToReregister),
      acceptor_(loop, listen_tcp(listen), [this](Fd socket) { accept(std::move(socket)); }),
      ticker_(loop, 50ms, [this] { advance(); }) {}

std::string Scheduler::address() const { return local_address(acceptor_.listener()); }

void Scheduler::accept(Fd socket) {
  const auto session = sessions_.emplace(sessions_.end());
  session->channel = std::make_unique<Channel>(
      loop_, std::move(socket), [this, session](Message& message, auto&) { handle(*session, message); },
      [this, session](const std::string& reason) {
        if (!session->node.empty()) {
          spdlog::info("node '{}' left: {}", session->node, reason);
          membership_.disconnect(session->node, now());
        }
        sessions_.erase(session);
        advance();
      });
}

void Scheduler::handle(Session& session, Message& message) {
  const auto node = [&]() -> const std::string& {
    if (session.node.empty()) throw InvalidArgument("a server must introduce its node first");
    return session.node;
  };
  std::visit(Overloaded{[&](const StatusQuery&) { session.channel->send(membership_.cluster()); },
                        [&](const Node& introduced) { register_node(session, introduced); },
                        [&](const Claim& claim) { membership_.claim(node(), claim, now()); },
                        [&](const Release& release) { membership_.release(node(), release.incarnation); }, kUnexpected},
             std::as_const(message));
  advance();
}

void Scheduler::register_node(Session& session, const Node& node) {
  if (!session.node.empty()) {
    if (node.name != session.node) throw InvalidArgument("a server cannot rename its node");
    return membership_.update(node);
  }
  membership_.join(node, now());
  session.node = node.name;
  spdlog::info("node '{}' joined", node.name);
}

void Scheduler::advance() {
  const Membership::Outcome outcome = membership_.advance(now());
  for (const Session& session : sessions_) {
    if (session.node.empty()) continue;
    if (outcome.changed) session.channel->send(*outcome.changed);
    for (const auto& [node, refusal] : outcome.refused) {
      if (node != session.node) continue;
      spdlog::warn("refused a rank on node '{}': {}", node, refusal.reason);
      session.channel->send(refusal);
    }
  }
}

}  // namespace afdlink
