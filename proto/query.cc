#include "afdlink/proto/query.h"

#include <set>

#include "afdlink/proto/socket_network.h"

namespace afdlink {
namespace {

struct Daemon {
  const char* kind;
  Network::Scope scope;
  std::string address;
  Ciphers ciphers;
  Nanos timeout = 5s;
};

template <typename Answer>
Answer query(const Daemon& daemon, const Message& request, std::initializer_list<int> descriptors = {}) {
  SocketNetwork network({daemon.ciphers});
  std::optional<Message> answer;
  std::string failure = fmt::format("no answer came in {} s", daemon.timeout / 1s);
  const std::unique_ptr<Channel> channel = network.dial(daemon.scope, daemon.address);
  channel->open(
      [&](const Message& message, auto&) {
        if (!answer) answer = message;
        network.loop().stop();
      },
      [&](const std::string& reason) {
        failure = reason;
        network.loop().stop();
      });
  const Subscription deadline = network.every(daemon.timeout, [&] { network.loop().stop(); });
  channel->send(request, descriptors);
  network.loop().run();

  if (answer && std::holds_alternative<Answer>(*answer)) return std::get<Answer>(*answer);
  if (const auto* refusal = answer ? std::get_if<Refusal>(&*answer) : nullptr)
    throw_error(refusal->code, refusal->reason);
  throw Unavailable("cannot reach the {} at {}: {}", daemon.kind, daemon.address,
                    answer ? "its answer makes no sense" : failure);
}

}  // namespace

Cluster query_scheduler(const std::string& address, const Message& request, const Ciphers& ciphers) {
  return query<Cluster>({"scheduler", Network::Scope::kCluster, address, ciphers}, request);
}

Measurement survey_from(const Node& node, const Survey& survey, const Ciphers& ciphers) {
  return query<Measurement>({"server", Network::Scope::kCluster, node.address, ciphers, 30s}, survey);
}

std::vector<Node> nodes_holding(const Cluster& cluster,
                                const std::function<bool(const GroupState&, const Holder&)>& wanted) {
  std::set<std::string> names;
  for (const GroupState& group : cluster.groups) {
    for (const Holder& holder : group.holders) {
      if (wanted(group, holder)) names.insert(holder.node);
    }
  }
  std::vector<Node> nodes = cluster.nodes;
  std::erase_if(nodes, [&](const Node& node) { return !names.contains(node.name); });
  return nodes;
}

std::vector<std::string> ask_nodes(const std::vector<Node>& nodes, const Message& request, const Ciphers& ciphers,
                                   Nanos timeout, const std::function<bool(size_t node, const Message&)>& on_answer) {
  SocketNetwork network({ciphers});
  std::vector<std::string> failures(nodes.size(), fmt::format("no answer came in {} s", timeout / 1s));
  std::map<size_t, std::unique_ptr<Channel>> channels;
  const auto end = [&](size_t node, const std::string& failure) {
    failures[node] = failure;
    channels.erase(node);
    if (channels.empty()) network.loop().stop();
  };
  for (size_t node = 0; node < nodes.size(); ++node) {
    try {
      Channel& channel = *(channels[node] = network.dial(Network::Scope::kCluster, nodes[node].address));
      channel.open(
          [&, node](const Message& message, auto&) {
            if (const auto* refusal = std::get_if<Refusal>(&message)) return end(node, refusal->reason);
            if (!on_answer(node, message)) end(node, "");
          },
          [&, node](const std::string& reason) { end(node, reason); });
      channel.send(request);
    } catch (const Error& error) {
      failures[node] = error.what();
    }
  }
  const Subscription deadline = network.every(timeout, [&] { network.loop().stop(); });
  if (!channels.empty()) network.loop().run();
  return failures;
}

void probe_server(const std::string& socket_path, int dma_buf, const std::string& pci) {
  query<Probe>({"server", Network::Scope::kNode, socket_path}, Probe{pci}, {dma_buf});
}

Traffic query_server(const std::string& socket_path) {
  return query<Traffic>({"server", Network::Scope::kNode, socket_path}, StatusQuery{});
}

}  // namespace afdlink
