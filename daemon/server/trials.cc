#include "afdlink/daemon/server/trials.h"

namespace afdlink {

void Trials::start(const Node& peer, Transport& transport, RailMask rails, Gauge::Task task, OnResult on_result) {
  std::unique_ptr<Channel> channel;
  try {
    if (trials_.size() >= kMaxTrials) throw Unavailable("{} test transfers are under way already", kMaxTrials);
    channel = network_.dial(Network::Scope::kCluster, peer.address);
  } catch (const Error& error) {
    return on_result({error.what()});
  }
  add(std::move(channel), transport, task, std::move(on_result)).dial(peer, std::array{rails}, true);
}

void Trials::accept(std::unique_ptr<Channel> channel, Transport& transport, const LinkHello& hello) {
  if (trials_.size() >= kMaxTrials) return channel->send(Refusal{.reason = "it has too many test transfers under way"});
  add(std::move(channel), transport, Gauge::Task::kAnswer, [](const Measurement&) {}).accept(hello);
}

Link& Trials::add(std::unique_ptr<Channel> channel, Transport& transport, Gauge::Task task, OnResult on_result) {
  auto link = std::make_unique<Link>(std::move(channel), transport, self_, [] {});
  return *trials_.emplace_back(Trial{task, std::move(on_result), nullptr, std::move(link)}).link;
}

void Trials::tick(Nanos silence) {
  trials_.remove_if([&](Trial& trial) {
    const std::optional<Measurement> result = advance(trial, silence);
    if (result) trial.on_result(*result);
    return result.has_value();
  });
}

std::optional<Measurement> Trials::advance(Trial& trial, Nanos silence) {
  Link& link = *trial.link;
  link.tick(silence, kForever);  // A gauge has a deadline of its own.
  try {
    if (!trial.gauge && link.up())
      trial.gauge = std::make_unique<Gauge>(link.transport(), link.paths()[0].data, trial.task);
  } catch (const Error& error) {
    link.send(Refusal{error.code(), error.what()});
    return Measurement{error.what()};
  }
  if (std::optional<Measurement> result = trial.gauge ? trial.gauge->take_result() : std::nullopt) return result;
  return link.failure().empty() ? std::nullopt : std::optional(Measurement{link.failure()});
}

}  // namespace afdlink
