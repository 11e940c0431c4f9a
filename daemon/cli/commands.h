// The commands, one file each. They return when they are done, and throw when they fail; InvalidArgument is wrong
// usage.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "afdlink/base/memory.h"
#include "afdlink/base/paths.h"
#include "afdlink/base/socket.h"
#include "afdlink/daemon/cli/local_cluster.h"
#include "afdlink/transport/transport.h"

namespace afdlink::cli {

struct DaemonFlags {
  std::string cpus;
  std::string runtime_dir = default_runtime_dir();
  std::string log_level = "info";
  std::string secret_file;
};

struct SchedulerFlags : DaemonFlags {
  std::string listen = kDefaultScheduler;
  double silence = 1;
};
void run_scheduler(const SchedulerFlags& flags);

struct ServerFlags : DaemonFlags {
  std::string scheduler = kDefaultScheduler;
  std::string node;
  std::string socket;
  std::string transport = "auto";
  std::vector<std::string> interfaces;
  VerbsOptions verbs;
  int pollers = 0;
  std::string host;
  std::string advertise;
  uint16_t port = 0;
  std::string metrics;
  uint64_t memory_per_user = installed_memory() / 2;
};
void run_server(const ServerFlags& flags);

// Not for users: a server runs it for each connection to its inline socket.
struct InlineRankFlags {
  std::string socket;
  uint32_t user = 0;
};
void run_inline_rank(const InlineRankFlags& flags);

struct ClusterFlags {
  int nodes = 1;
  std::string transport = "auto";
  std::vector<std::string> interfaces;
  std::vector<std::string> hosts;
  std::vector<std::string> namespaces;
  bool json = false;
};
LocalClusterOptions cluster_options(const ClusterFlags& flags);

struct UpFlags : ClusterFlags {
  std::string log_level = "info";
  bool private_cluster = false;
};
void run_up(const UpFlags& flags);

struct DemoFlags : ClusterFlags {
  DemoFlags() { nodes = 2; }

  int attention = 2;
  int ffn = 2;
  int tokens = 128;
  int hidden = 7168;
  int layers = 61;
  std::string activation = "silu";
  std::string device = "cpu";
  std::string memory = "auto";
};
void run_demo(const DemoFlags& flags);

struct ToolFlags {
  std::string scheduler = kDefaultScheduler;
  std::string secret_file;
  bool json = false;
};

struct StatusFlags : ToolFlags {
  bool watch = false;
};
void run_status(const StatusFlags& flags);

struct TraceFlags : ToolFlags {
  std::string output = "afdlink-trace.json";
  double seconds = 2;
  std::string group;
};
void run_trace(const TraceFlags& flags);

struct BenchFlags : ClusterFlags {
  std::string exchange = "both";
  std::vector<int> tokens{1, 8, 32, 128, 1024};
  int hidden = 7168;
  int topk = 8;
  std::string wire = "fp8_e4m3";
  int attention = 1;
  int ffn = 1;
  bool reduce = false;
  double seconds = 0.5;
  // On a running cluster:
  std::vector<std::string> sockets;
  std::string role = "both";
  std::string group = "bench";
};
void run_bench(const BenchFlags& flags);

struct DrainFlags : ToolFlags {
  std::string group;
  std::optional<int> rank;
  std::string node;
  bool undo = false;
  double timeout = 60;
};
void run_drain(const DrainFlags& flags);

struct DoctorFlags : ToolFlags {
  DoctorFlags() { scheduler.clear(); }  // Only this machine is checked.
};
void run_doctor(const DoctorFlags& flags);

}  // namespace afdlink::cli
