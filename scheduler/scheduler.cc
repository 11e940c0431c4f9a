#include "afdlink/scheduler/scheduler.h"

#include <spdlog/spdlog.h>

#include "afdlink/base/random.h"

namespace afdlink {
namespace {

// A server tries again on each tick.
constexpr Nanos kTimeToReregister = 12 * kTick;
// Every server reads the whole cluster after each change, so when many ranks start at once their news is gathered.
constexpr int kAnnouncementsPerTick = 4;

}  // namespace

Scheduler::Scheduler(Network& network, const std::string& listen, const std::string& cpus, Nanos silence)
    : silence_(silence),
      // No server can be waiting for a port that the system has yet to choose.
      membership_({cpus, listen.ends_with(":0") ? 0s : kTimeToReregister, silence}),
      sessions_([this](Session& session, const Message& message, auto&) { handle(session, message); },
                [this](const Session& session, const std::string& reason) { on_end(session, reason); }),
      listener_(network.listen(Network::Scope::kCluster, listen,
                               [this](auto channel) { sessions_.accept(std::move(channel)); })),
      ticker_(network.every(kTick, [this] { tick(); })) {}

void Scheduler::handle(Session& session, const Message& message) {
  const auto node = [&]() -> const std::string& {
    if (!session.introduced()) throw InvalidArgument("a server must introduce its node first");
    return session.node;
  };
  const auto only_of = is_operator(session.user) ? std::nullopt : std::optional(session.user);
  if (std::holds_alternative<Heartbeat>(message)) return;
  std::visit(Overloaded{[&](const StatusQuery&) { session.channel->send(membership_.cluster(time_, only_of)); },
                        [&](const Drain& drain) {
                          membership_.drain(drain, only_of, random_id(), time_);
                          session.channel->send(membership_.cluster(time_, only_of));
                        },
                        [&](const Node& introduced) { register_node(session, introduced); },
                        [&](const Claim& claim) { membership_.claim(node(), claim, time_); },
                        [&](const Report& report) { membership_.report(node(), report); },
                        [&](const Release& release) { membership_.release(node(), release.incarnation); }, kUnexpected},
             message);
  const bool can_wait = std::holds_alternative<Claim>(message) || std::holds_alternative<Node>(message);
  if (!can_wait || announcements_ < kAnnouncementsPerTick) advance();
}

void Scheduler::register_node(Session& session, const Node& node) {
  if (!is_operator(session.user)) throw Unavailable("a server must run as the scheduler's user, {}", ::geteuid());
  if (session.introduced()) {
    if (node.name != session.node) throw InvalidArgument("a server cannot rename its node");
    return membership_.update(node);
  }
  // The same server may have given up on a connection that still looks open from here.
  const auto earlier = std::ranges::find_if(sessions_, [&](const Session& known) {
    return known.node == node.name && known.incarnation == node.incarnation;
  });
  if (earlier != sessions_.end() && earlier->introduced()) sessions_.drop(*earlier, "it connected again");
  membership_.join(node, time_);
  session.node = node.name;
  session.incarnation = node.incarnation;
  session.channel->send(Heartbeat{});
  spdlog::info("node '{}' joined", node.name);
}

void Scheduler::on_end(const Session& session, const std::string& reason) {
  if (!session.introduced()) return;
  spdlog::info("node '{}' left: {}", session.node, reason);
  membership_.disconnect(session.node, time_ - session.quiet);
  advance();
}

void Scheduler::tick() {
  time_ += kTick;
  announcements_ = 0;
  sessions_.tick();
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    Session& session = *next++;
    if (!session.introduced()) continue;
    if (session.quiet >= silence_) {
      sessions_.drop(session, "it is silent");
    } else if (time_ / kTick % kTicksPerHeartbeat == 0) {
      session.channel->send(Heartbeat{});
    }
  }
  advance();
}

void Scheduler::advance() {
  const Membership::Outcome outcome = membership_.advance(time_);
  if (outcome.changed) ++announcements_;
  for (const Session& session : sessions_) {
    if (!session.introduced()) continue;
    for (const auto& [node, refusal] : outcome.refused) {
      if (node != session.node) continue;
      spdlog::warn("refused a rank on node '{}': {}", node, refusal.reason);
      session.channel->send(refusal);
    }
    if (outcome.changed) session.channel->send(*outcome.changed);
  }
}

}  // namespace afdlink
