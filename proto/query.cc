#include "afdlink/proto/query.h"

#include "afdlink/proto/socket_network.h"

namespace afdlink {
namespace {

template <typename Answer>
Answer query(Network::Scope scope, const std::string& address, const Message& request,
             std::initializer_list<int> descriptors = {}) {
  SocketNetwork network;
  std::optional<Message> answer;
  std::string failure = "no answer came in 5 s";
  const std::unique_ptr<Channel> channel = network.dial(scope, address);
  channel->open(
      [&](const Message& message, auto&) {
        if (!answer) answer = message;
        network.loop().stop();
      },
      [&](const std::string& reason) {
        failure = reason;
        network.loop().stop();
      });
  const Subscription deadline = network.every(5s, [&] { network.loop().stop(); });
  channel->send(request, descriptors);
  network.loop().run();

  if (answer && std::holds_alternative<Answer>(*answer)) return std::get<Answer>(*answer);
  if (const auto* refusal = answer ? std::get_if<Refusal>(&*answer) : nullptr)
    throw_error(refusal->code, refusal->reason);
  throw Unavailable("cannot reach the {} at {}: {}", scope == Network::Scope::kNode ? "server" : "scheduler", address,
                    answer ? "its answer makes no sense" : failure);
}

}  // namespace

Cluster query_scheduler(const std::string& address, const Message& request) {
  return query<Cluster>(Network::Scope::kCluster, address, request);
}

void probe_server(const std::string& socket_path, int dma_buf) {
  query<Probe>(Network::Scope::kNode, socket_path, Probe{}, {dma_buf});
}

Traffic query_server(const std::string& socket_path) {
  return query<Traffic>(Network::Scope::kNode, socket_path, StatusQuery{});
}

}  // namespace afdlink
