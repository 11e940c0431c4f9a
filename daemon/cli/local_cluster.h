// A scheduler and some servers on this machine, each a process of its own.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "afdlink/daemon/cli/process.h"

namespace afdlink {

struct LocalClusterOptions {
  std::string executable;
  int nodes = 1;
  std::string transport = "auto";
  std::vector<std::string> interfaces;  // Dealt to the nodes in turn.
  std::string listen = "127.0.0.1:0";
  std::string runtime_dir;   // Empty makes a temporary one.
  std::string first_socket;  // Empty puts it in the runtime directory, like the others.
  std::string log_level = "warning";
  std::vector<std::string> server_flags;  // More of them.
};

class LocalCluster {
 public:
  static constexpr int kMaxNodes = 64;

  // Returns once the scheduler knows every server.
  explicit LocalCluster(LocalClusterOptions options);

  const std::string& scheduler_address() const { return options_.listen; }
  const std::vector<std::string>& sockets() const { return sockets_; }
  std::string transport() const;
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
  std::string start(std::unique_ptr<ChildProcess>& process, std::vector<std::string> arguments) const;

  LocalClusterOptions options_;
  std::optional<TemporaryDirectory> temporary_;
  std::vector<std::string> sockets_;
  std::unique_ptr<ChildProcess> scheduler_;
  std::vector<std::unique_ptr<ChildProcess>> servers_;
};

}  // namespace afdlink
