#include "afdlink/daemon/cli/local_cluster.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "afdlink/base/paths.h"
#include "afdlink/base/random.h"
#include "afdlink/base/socket.h"
#include "afdlink/proto/query.h"

namespace afdlink {
namespace {

constexpr Nanos kStartTimeout = 60s;  // Generous, for emulated machines.

}  // namespace

LocalCluster::TemporaryDirectory::TemporaryDirectory()
    : path(std::filesystem::temp_directory_path() / "afdlink-XXXXXX") {
  if (::mkdtemp(path.data()) == nullptr) throw Unavailable("cannot create {}: {}", path, errno_text());
}

LocalCluster::TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

LocalCluster::LocalCluster(LocalClusterOptions options) : options_(std::move(options)) {
  check_range("the number of nodes", options_.nodes, 1, kMaxNodes);
  if (options_.runtime_dir.empty()) options_.runtime_dir = temporary_.emplace().path;
  for (const std::vector<std::string>& list : {options_.hosts, options_.namespaces}) {
    if (list.empty() || std::ssize(list) == options_.nodes) continue;
    throw InvalidArgument("--host and --netns need a value for each of the {} nodes", options_.nodes);
  }
  if (!options_.hosts.empty()) make_secret();
  scheduler_address_ = HostPort{options_.hosts.empty() ? kLoopback : options_.hosts[0], options_.port}.text();
  start_scheduler();
  servers_.resize(options_.nodes);
  for (int node = 0; node < options_.nodes; ++node) {
    const bool chosen = node == 0 && !options_.first_socket.empty();
    sockets_.push_back(chosen ? options_.first_socket : fmt::format("{}/node{}.sock", options_.runtime_dir, node));
    start_server(node);
  }
  const Nanos deadline = now() + kStartTimeout;
  while (std::ssize(query().nodes) < options_.nodes) {
    check();
    if (now() > deadline) throw Unavailable("the servers did not reach the scheduler at {}", scheduler_address());
    scheduler_->exit_status(2ms);
  }
}

void LocalCluster::start_scheduler() {
  const std::string line = start(scheduler_, {"scheduler", "--listen", scheduler_address_});
  scheduler_address_ = line.substr(line.rfind(' ') + 1);
}

void LocalCluster::start_server(int node) {
  std::vector<std::string> arguments{
      "server",   "--scheduler",     scheduler_address_, "--node",          fmt::format("node{}", node),
      "--socket", sockets_.at(node), "--transport",      options_.transport};
  arguments.insert(arguments.end(), {"--host", options_.hosts.empty() ? host(node) : options_.hosts[node]});
  arguments.insert(arguments.end(), options_.server_flags.begin(), options_.server_flags.end());
  if (!options_.interfaces.empty()) {
    arguments.insert(arguments.end(), {"--interface", options_.interfaces[node % options_.interfaces.size()]});
  }
  start(servers_.at(node), std::move(arguments), options_.namespaces.empty() ? "" : options_.namespaces[node]);
}

std::string LocalCluster::start(std::unique_ptr<ChildProcess>& process, std::vector<std::string> arguments,
                                const std::string& network) const {
  process.reset();
  const std::string command = arguments[0];
  arguments.insert(arguments.begin(), options_.executable);
  arguments.insert(arguments.end(), {"--runtime-dir", options_.runtime_dir, "--log-level", options_.log_level});
  // Even an empty one, which overrides the environment's.
  arguments.insert(arguments.end(), {"--secret-file", secret_file_});
  if (!network.empty()) arguments.insert(arguments.begin(), {"/usr/bin/env", "ip", "netns", "exec", network});
  std::array<int, 2> ends{};
  checked(::pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  const Fd output(ends[0]);
  process = std::make_unique<ChildProcess>(arguments, Fd(ends[1]).get());

  std::array<char, 256> line{};  // It is written at once.
  const ssize_t bytes =
      await_fd(output.get(), POLLIN, kStartTimeout) ? ::read(output.get(), line.data(), line.size()) : 0;
  if (bytes <= 0) throw Unavailable("the {} did not start", command);
  return {line.data(), static_cast<size_t>(bytes - 1)};
}

void LocalCluster::make_secret() {
  prepare_runtime_dir(options_.runtime_dir);
  secret_file_ = options_.runtime_dir + "/secret";
  const std::string secret =
      fmt::format("{:016x}{:016x}{:016x}{:016x}", random_id(), random_id(), random_id(), random_id());
  const Fd file(checked(::open(secret_file_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600),
                        "create a secret"));
  checked(::write(file.get(), secret.data(), secret.size()), "write a secret");
  ciphers_ = tls_with_secret(secret_file_);
}

Cluster LocalCluster::query(const Message& request) const {
  return query_scheduler(scheduler_address_, request, ciphers_);
}

std::string LocalCluster::transport() const {
  const Node first = query().nodes.at(0);
  return first.links.empty() ? first.transport : first.links[0].transport;
}

void LocalCluster::check() {
  if (const auto status = scheduler_->exit_status()) throw Unavailable("the scheduler exited with status {}", *status);
  for (size_t node = 0; node < servers_.size(); ++node) {
    if (const auto status = servers_[node]->exit_status()) {
      throw Unavailable("the server of node{} exited with status {}", node, *status);
    }
  }
}

int node_of(Role role, int rank, int nodes) {
  const int attention_nodes = (nodes + 1) / 2;
  if (role == Role::kAttention || nodes == 1) return rank % attention_nodes;
  return attention_nodes + rank % (nodes - attention_nodes);
}

Traffic traffic_of(const std::vector<std::string>& sockets) {
  Traffic sum;
  for (const std::string& socket : sockets) {
    const Traffic traffic = query_server(socket);
    sum.transfers += traffic.transfers;
    sum.bytes += traffic.bytes;
  }
  return sum;
}

void RankProcesses::await(const std::function<bool()>& done) {
  while (!done()) {
    if (interruption_.wait(50ms)) throw Unavailable("interrupted");
    if (cluster_ != nullptr) cluster_->check();
    for (ChildProcess& rank : processes_) {
      if (const int status = rank.exit_status().value_or(0)) throw Unavailable("a rank exited with status {}", status);
    }
  }
}

void RankProcesses::await_exits() {
  await([&] { return std::ranges::all_of(processes_, [](ChildProcess& rank) { return rank.exit_status() == 0; }); });
}

}  // namespace afdlink
