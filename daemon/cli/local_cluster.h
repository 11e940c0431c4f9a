// A scheduler and some servers on this machine, each a process of its own.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "afdlink/daemon/cli/process.h"
#include "afdlink/proto/cipher.h"
#include "afdlink/proto/messages.h"

namespace afdlink {

struct LocalClusterOptions {
  std::string executable;
  int nodes = 1;
  std::string transport = "auto";
  std::vector<std::string> interfaces;  // Dealt to the nodes in turn.
  // For each node, or empty. The scheduler shares the first host, in the caller's namespace. Hosts bring a secret.
  std::vector<std::string> hosts;
  std::vector<std::string> namespaces;  // As `ip netns` names them.
  uint16_t port = 0;                    // The scheduler's.
  std::string runtime_dir;              // Empty makes a temporary one.
  std::string first_socket;             // Empty puts it in the runtime directory, like the others.
  std::string log_level = "warning";
  std::vector<std::string> server_flags;  // More of them.
};

class LocalCluster {
 public:
  static constexpr int kMaxNodes = 64;

  // Returns once the scheduler knows every server.
  explicit LocalCluster(LocalClusterOptions options);

  const std::string& scheduler_address() const { return scheduler_address_; }
  const std::string& secret_file() const { return secret_file_; }  // Empty if there is none.
  Cluster query(const Message& request = StatusQuery{}) const;
  const std::vector<std::string>& sockets() const { return sockets_; }
  std::string transport() const;  // What the links use, or would.
  // Each node has a loopback address of its own, so that it can be cut off alone.
  static std::string host(int node) { return fmt::format("127.0.1.{}", node + 1); }
  // Throws Unavailable if one of the processes has exited.
  void check();

  ChildProcess& scheduler() { return *scheduler_; }
  ChildProcess& server(int node) { return *servers_.at(node); }
  // These end the previous process, if it still runs.
  void start_scheduler();
  void start_server(int node);

 private:
  class TemporaryDirectory {
   public:
    TemporaryDirectory();
    TemporaryDirectory(const TemporaryDirectory&) = delete;
    TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
    ~TemporaryDirectory();

    std::string path;
  };

  // Returns the line that the daemon prints once it listens.
  std::string start(std::unique_ptr<ChildProcess>& process, std::vector<std::string> arguments,
                    const std::string& network = "") const;
  void make_secret();

  LocalClusterOptions options_;
  std::optional<TemporaryDirectory> temporary_;
  std::string scheduler_address_;
  std::string secret_file_;
  Ciphers ciphers_;
  std::vector<std::string> sockets_;
  std::unique_ptr<ChildProcess> scheduler_;
  std::vector<std::unique_ptr<ChildProcess>> servers_;
};

// Attention ranks share the first half of the nodes, and FFN ranks the rest.
int node_of(Role role, int rank, int nodes);

// What these servers have written to their links, in all.
Traffic traffic_of(const std::vector<std::string>& sockets);

// The processes that a command forks to be its ranks.
class RankProcesses {
 public:
  // `cluster` is null if the servers are not the command's own.
  RankProcesses(const Interruption& interruption, LocalCluster* cluster)
      : interruption_(interruption), cluster_(cluster) {}

  void start(const std::function<void()>& body) { processes_.emplace_front(body); }
  void clear() { processes_.clear(); }
  // Throws Unavailable if a signal comes first, or a rank or daemon fails.
  void await(const std::function<bool()>& done);
  void await_exits();

 private:
  const Interruption& interruption_;
  LocalCluster* cluster_;
  std::deque<ChildProcess> processes_;  // The last to start is the first to end.
};

}  // namespace afdlink
