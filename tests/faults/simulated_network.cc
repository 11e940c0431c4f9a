#include "faults/simulated_network.h"

#include <sys/eventfd.h>

namespace afdlink::test {

struct SimulatedNetwork::End {
  bool has_event() const { return on_message && !reported && (!inbox.empty() || closed); }

  Scope scope;
  std::weak_ptr<End> peer;
  std::deque<std::pair<Message, std::vector<Fd>>> inbox;
  bool closed = false;
  bool cut = false;
  bool reported = false;
  Channel::OnMessage on_message;
  Channel::OnClose on_close;
};

class SimulatedNetwork::SimulatedChannel final : public Channel {
 public:
  explicit SimulatedChannel(std::shared_ptr<End> end) : end_(std::move(end)) {}
  ~SimulatedChannel() override {
    end_->reported = true;
    if (const auto peer = end_->peer.lock(); peer && !end_->cut) peer->closed = true;
  }

  void open(OnMessage on_message, OnClose on_close) override {
    end_->on_message = std::move(on_message);
    end_->on_close = std::move(on_close);
  }

  void send(const Message& message, std::initializer_list<int> descriptors) override {
    const auto peer = end_->peer.lock();
    if (!peer || end_->cut) return;
    auto& copies = peer->inbox.emplace_back(message, std::vector<Fd>()).second;
    for (const int fd : descriptors) copies.push_back(Fd::duplicate(fd));
  }

  std::optional<uid_t> peer_user() const override { return 0; }

 private:
  std::shared_ptr<End> end_;
};

std::unique_ptr<Channel> SimulatedNetwork::dial(Scope scope, const std::string& address) {
  if (world_.listeners[address].expired()) throw Unavailable("nobody listens on {}", address);
  SimulatedNetwork& listener = *world_.owners[address];
  const auto near = std::make_shared<End>(End{scope});
  const auto far = std::make_shared<End>(End{scope, near});
  near->peer = far;
  ends_.push_back(near);
  listener.ends_.push_back(far);
  listener.backlog_.emplace_back(address, std::make_unique<SimulatedChannel>(far));
  return std::make_unique<SimulatedChannel>(near);
}

Network::Listener SimulatedNetwork::listen(Scope /*scope*/, const std::string& address,
                                           std::function<void(std::unique_ptr<Channel>)> on_channel) {
  const std::string chosen = address.ends_with(":0") ? address + std::to_string(world_.next_port++) : address;
  const auto callback = std::make_shared<decltype(on_channel)>(std::move(on_channel));
  world_.listeners[chosen] = callback;
  world_.owners[chosen] = this;
  return {chosen, callback};
}

Subscription SimulatedNetwork::every(Nanos /*period*/, std::function<void()> callback) {
  auto kept = std::make_shared<std::function<void()>>(std::move(callback));
  ticker_ = kept;
  return kept;
}

Subscription SimulatedNetwork::when_signalled(int eventfd, std::function<void()> callback) {
  auto kept = std::make_shared<std::function<void()>>(std::move(callback));
  eventfd_ = eventfd;
  on_signal_ = kept;
  return kept;
}

bool SimulatedNetwork::step() {
  std::erase_if(ends_, [](const auto& end) { return end.expired(); });
  std::vector<std::shared_ptr<End>> ready;
  for (const auto& end : ends_) {
    if (end.lock()->has_event()) ready.push_back(end.lock());
  }
  if (!backlog_.empty() && (ready.empty() || world_.random() % 2 == 0)) {
    auto [address, channel] = std::move(backlog_.front());
    backlog_.pop_front();
    (*world_.listeners[address].lock())(std::move(channel));
    return true;
  }
  const bool signal_first = ready.empty() || world_.random() % 4 == 0;
  if (eventfd_t count = 0; signal_first && !on_signal_.expired() && ::eventfd_read(eventfd_, &count) == 0) {
    (*on_signal_.lock())();
    return true;
  }
  if (ready.empty()) return false;

  End& end = *ready[world_.random() % ready.size()];
  std::string reason = "the connection was closed";
  if (!end.inbox.empty()) {
    auto [message, descriptors] = std::move(end.inbox.front());
    end.inbox.pop_front();
    try {
      Channel::OnMessage(end.on_message)(message, descriptors);  // A copy, since it may be replaced meanwhile.
      return true;
    } catch (const Error& error) {
      reason = error.what();
      if (const auto peer = end.peer.lock()) peer->inbox.emplace_back(Refusal{error.code(), reason}, std::vector<Fd>());
    }
  }
  end.reported = true;
  end.on_close(reason);
  return true;
}

void SimulatedNetwork::tick() {
  if (const auto callback = ticker_.lock()) (*callback)();
}

void SimulatedNetwork::cut_a_connection() {
  const auto end = ends_.empty() ? nullptr : ends_[world_.random() % ends_.size()].lock();
  const auto peer = end ? end->peer.lock() : nullptr;
  if (peer && end->scope == Scope::kCluster) end->cut = peer->cut = true;
}

}  // namespace afdlink::test
