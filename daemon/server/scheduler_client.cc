#include "afdlink/daemon/server/scheduler_client.h"

#include <spdlog/spdlog.h>

namespace afdlink {

void SchedulerClient::connect() {
  ++dials_;
  try {
    channel_ = network_.dial(Network::Scope::kCluster, address_);
  } catch (const Error& error) {
    return lose(error.what());
  }
  channel_->open([this](const Message& message, auto&) { handle(message); },
                 [this](const std::string& reason) { lose(reason); });
  trusted_ = false;
  quiet_ = {};
  handlers_.on_connect();
}

void SchedulerClient::tick(Nanos silence) {
  // The node's name may be held by a predecessor that the scheduler has yet to find silent.
  refused_for_ = refusal_.empty() ? 0s : refused_for_ + kTick;
  if (refused_for_ > 2 * silence) throw Unavailable("the scheduler refused this server: {}", refusal_);

  quiet_ += kTick;
  if (channel_ && quiet_ >= silence) lose("it is silent");
  if (!channel_) connect();
  if (++ticks_ % kTicksPerHeartbeat == 0) send(Heartbeat{});
}

void SchedulerClient::handle(const Message& message) {
  quiet_ = {};
  const auto* refusal = std::get_if<Refusal>(&message);
  if (refusal != nullptr && refusal->incarnation == 0) {
    refusal_ = refusal->reason;
    channel_.reset();
    return;
  }
  trusted_ = trusted_ || is_operator(channel_->peer_user());
  if (!trusted_) return lose("another user listens there");
  refusal_.clear();
  if (!std::exchange(reasons_, {}).empty()) spdlog::info("reached the scheduler");
  std::visit(Overloaded{[&](const Cluster& cluster) { handlers_.on_cluster(cluster); },
                        [&](const Refusal& refused) { handlers_.on_rank_refused(refused); }, [](const Heartbeat&) {},
                        kUnexpected},
             message);
}

void SchedulerClient::lose(const std::string& reason) {
  if (reasons_.size() < kMaxReasons && reasons_.insert(reason).second) {
    spdlog::warn("waiting for the scheduler at {}: {}", address_, reason);
  }
  refusal_.clear();
  channel_.reset();
}

}  // namespace afdlink
