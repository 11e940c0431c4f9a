// The command line. Exit status: 0 done, 1 failed, 2 wrong usage.
#include <CLI/CLI.hpp>

#include "afdlink/base/cpu_claim.h"
#include "afdlink/base/error.h"
#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/config_flags.h"
#include "afdlink/daemon/cli/manual.h"
#include "afdlink/daemon/cli/service.h"

namespace afdlink::cli {
namespace {

void add_commands(CLI::App& app);

// A mistake in any table is refused, whichever command reads the file.
std::vector<Setting> read_checked_config(const std::string& path) {
  std::vector<Setting> settings = read_config(path);
  CLI::App scratch;
  add_commands(scratch);
  check_settings(scratch, settings);
  return settings;
}

// The system's configuration serves a tool that asks about the system's cluster. Its secret would fail on any other.
std::vector<Setting> system_settings(const CLI::App& tool, const ToolFlags& flags) {
  if (flags.scheduler.empty() || has_own_server() || ::access(kSystemConfig, F_OK) != 0) return {};
  std::vector<Setting> settings = read_checked_config(kSystemConfig);
  const Setting* scheduler = setting_for(tool, "scheduler", settings);
  const std::string configured = scheduler == nullptr ? kDefaultScheduler : scheduler->values[0];
  if (tool.count("--scheduler") != 0 && flags.scheduler != configured) return {};
  const Setting* secret = setting_for(tool, "secret-file", settings);
  if (tool.count("--secret-file") == 0 && secret != nullptr && ::access(secret->values[0].c_str(), R_OK) != 0 &&
      errno == EACCES) {
    throw Unavailable("only an operator may read the cluster's secret, {}; use sudo", secret->values[0]);
  }
  return settings;
}

// Adds a command, and returns its flags for options to be bound to.
template <typename Flags>
std::pair<CLI::App*, Flags*> add_command(CLI::App& app, const char* name, const char* about,
                                         void (*run)(const Flags&)) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand(name, about);
  const CLI::Option* config = command->add_option("--config")
                                  ->description("A TOML file with the flags that are not given here")
                                  ->type_name("FILE");
  command->callback([command, config, flags, run] {
    if (!config->empty()) {
      apply_settings(*command, read_checked_config(config->results()[0]));
    } else if constexpr (std::is_base_of_v<ToolFlags, Flags>) {
      apply_settings(*command, system_settings(*command, *flags));
    }
    run(*flags);
  });
  return {command, flags.get()};
}

// Has a value parsed while its origin is still known, so that an error can name the flag, or the file and the key.
template <typename Parse>
CLI::Validator parsed_by(Parse parse, bool may_be_empty = true) {
  return {[=](const std::string& value) -> std::string {
            try {
              if (!value.empty() || !may_be_empty) parse(value);
            } catch (const InvalidArgument& error) {
              return error.what();
            }
            return "";
          },
          ""};
}

void add_address(CLI::App* command, const char* flag, std::string& address, const char* about) {
  command->add_option(flag, address, about)->type_name("HOST:PORT")->check(parsed_by(HostPort::parse, address.empty()));
}

void add_log_level(CLI::App* command, std::string& level) {
  command->add_option("--log-level", level, "The least severe messages to log")
      ->check(CLI::IsMember({"info", "warning", "error"}));
}

void add_transport(CLI::App* command, std::string& transport) {
  command->add_option("--transport", transport, "Between nodes; auto takes verbs where it works, and TCP otherwise")
      ->check(CLI::IsMember({"auto", "verbs", "ucx", "tcp"}));
}

void add_secret_file(CLI::App* command, std::string& path) {
  command->add_option("--secret-file", path, "The cluster's secret, which it needs off loopback")
      ->type_name("FILE")
      ->envname("AFDLINK_SECRET_FILE");
}

void add_tool_flags(CLI::App* command, ToolFlags& flags) {
  add_address(command, "--scheduler", flags.scheduler, "The scheduler's address");
  add_secret_file(command, flags.secret_file);
  command->add_flag("--json", flags.json, "Report in JSON");
}

void add_daemon_flags(CLI::App* command, DaemonFlags& flags) {
  add_secret_file(command, flags.secret_file);
  command->add_option("--cpus", flags.cpus, "CPUs to claim, such as 2-3 (default: a free core)")
      ->type_name("LIST")
      ->check(parsed_by(parse_cpu_list));
  command->add_option("--runtime-dir", flags.runtime_dir, "For sockets and CPU claims (default: one for each user)")
      ->type_name("DIR")
      ->default_str("");
  add_log_level(command, flags.log_level);
}

void add_cluster_flags(CLI::App* command, ClusterFlags& flags) {
  command->add_option("--nodes", flags.nodes, "Servers to start");
  add_transport(command, flags.transport);
  command->add_option("--interface", flags.interfaces, "Each node's RDMA ports, as in a,b; dealt to the nodes in turn")
      ->type_name("NAMES")
      ->default_str("");
  command->add_option("--host", flags.hosts, "Each node's address; the scheduler shares the first (default: loopback)")
      ->type_name("ADDRESS")
      ->default_str("");
  command->add_option("--netns", flags.namespaces, "Each node's network namespace; run this command in the first")
      ->type_name("NAME")
      ->default_str("");
  command->add_flag("--json", flags.json, "Report in JSON");
}

void add_network_flags(CLI::App* server, ServerFlags& flags) {
  add_transport(server, flags.transport);
  server->add_option("--host", flags.host, "The address to bind (default: the one that leads to the scheduler)")
      ->type_name("HOST");
  server->add_option("--advertise", flags.advertise, "The address that other servers dial, if it is another")
      ->type_name("HOST");
  server->add_option("--port", flags.port, "For links, and the next one for TCP data (default: any that are free)")
      ->check(CLI::Range(0, 65534))
      ->default_str("");
  server
      ->add_option("--interface", flags.interfaces,
                   "RDMA ports: DEVICE, DEVICE:PORT or a network interface (default: the fastest ones)")
      ->type_name("NAME")
      ->delimiter(',')
      ->default_str("");
  server
      ->add_option("--pollers", flags.pollers, "Threads that move bytes (default: one per port, as far as cores allow)")
      ->check(CLI::Range(1, kMaxRails))
      ->default_str("");
  server
      ->add_option("--gid-index", flags.verbs.gid_index,
                   "The GID of every port (default: chosen for each port and peer)")
      ->check(CLI::Range(0, 255));
  server->add_option("--traffic-class", flags.verbs.traffic_class, "RoCE's DSCP times four, plus the ECN bits")
      ->check(CLI::Range(0, 255));
  server->add_option("--service-level", flags.verbs.service_level, "InfiniBand's service level")
      ->check(CLI::Range(0, 15));
  server
      ->add_option("--queue-pairs", flags.verbs.queue_pairs,
                   "For each port and peer (default: one per member of a bond)")
      ->check(CLI::Range(1, kMaxQueuePairs))
      ->default_str("");
}

void add_daemons(CLI::App& app) {
  const auto [scheduler, own] = add_command(app, "scheduler", "Run the cluster's scheduler", run_scheduler);
  add_address(scheduler, "--listen", own->listen, "Where servers reach it");
  scheduler->add_option("--silence", own->silence, "Seconds after which a silent rank or node is suspect")
      ->check(CLI::Range(0.5, 3600.0));
  add_daemon_flags(scheduler, *own);

  const auto [server, flags] = add_command(app, "server", "Run a node's server", run_server);
  add_address(server, "--scheduler", flags->scheduler, "The scheduler's address");
  server->add_option("--node", flags->node, "This node's name (default: the host name)")
      ->type_name("NAME")
      ->check(parsed_by([](const std::string& name) { check_name("the node's name", name); }));
  server->add_option("--socket", flags->socket, "Where ranks attach (default: server.sock in the runtime directory)")
      ->type_name("PATH")
      ->envname("AFDLINK_SOCKET");
  add_network_flags(server, *flags);
  add_address(server, "--metrics", flags->metrics, "Where to serve Prometheus metrics (default: nowhere)");
  server
      ->add_option("--memory-per-user", flags->memory_per_user,
                   "For one user's blocks and mirrors (default: half the memory)")
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(uint64_t{0}, uint64_t{INT64_MAX}).description(""))  // A negative number wraps around.
      ->default_str("");
  add_daemon_flags(server, *flags);
}

void add_up(CLI::App& app) {
  const auto [up, flags] = add_command(app, "up", "Run a scheduler and servers on this machine, until Ctrl-C", run_up);
  add_cluster_flags(up, *flags);
  add_log_level(up, flags->log_level);
  up->add_flag("--private", flags->private_cluster,
               "Take a free port and a temporary directory, and also stop when nothing reads standard output");
}

void add_demo(CLI::App& app) {
  const auto [demo, flags] =
      add_command(app, "demo", "Decode a synthetic MoE model here, and check every result", run_demo);
  demo->add_option("--attention", flags->attention, "Attention ranks");
  demo->add_option("--ffn", flags->ffn, "FFN ranks");
  demo->add_option("--tokens", flags->tokens, "Tokens per attention rank and stage");
  demo->add_option("--hidden", flags->hidden, "Values per token");
  demo->add_option("--layers", flags->layers, "Layers");
  demo->add_option("--activation", flags->activation, "Of the built-in experts");
  demo->add_option("--device", flags->device,
                   "Where the ranks' kernels run: cpu, cuda or hip, or one GPU as in cuda:0");
  demo->add_option("--memory", flags->memory, "Where a GPU rank's blocks lie: auto, device or host");
  add_cluster_flags(demo, *flags);
}

void add_status(CLI::App& app) {
  const auto [status, flags] =
      add_command(app, "status", "Show the nodes, their cores and links, and the ranks", run_status);
  add_tool_flags(status, *flags);
  status->add_flag("--watch", flags->watch, "Repeat every second");
}

void add_trace(CLI::App& app) {
  const auto [trace, flags] = add_command(app, "trace", "Record the cluster's exchanges for Perfetto", run_trace);
  add_tool_flags(trace, *flags);
  trace->add_option("--output", flags->output, "The file to write")->type_name("FILE");
  trace->add_option("--seconds", flags->seconds, "How long to record")->check(CLI::Range(0.1, 60.0));
  trace->add_option("--group", flags->group, "Only this group")->type_name("NAME");
}

void add_bench(CLI::App& app) {
  const auto [bench, flags] = add_command(app, "bench", "Time round trips over a range of sizes", run_bench);
  bench->add_option("--exchange", flags->exchange, "Which to time")->check(CLI::IsMember({"dense", "routed", "both"}));
  bench->add_option("--tokens", flags->tokens, "The sizes, in tokens per attention rank")->delimiter(',');
  bench->add_option("--hidden", flags->hidden, "Values per token");
  bench->add_option("--topk", flags->topk, "Experts per token, of 256");
  bench->add_option("--wire", flags->wire, "The routed exchange's wire format, or none");
  bench->add_option("--attention", flags->attention, "Attention ranks");
  bench->add_option("--ffn", flags->ffn, "FFN ranks");
  bench->add_flag("--reduce", flags->reduce, "Make each node's FFN ranks a reduce group");
  bench->add_option("--seconds", flags->seconds, "For each size and exchange")->check(CLI::Range(0.01, 600.0));
  bench->add_option("--socket", flags->sockets, "Use these running servers in place of a private cluster")
      ->type_name("PATH")
      ->default_str("");
  bench->add_option("--role", flags->role, "The ranks to run here; run the others on another node of a running cluster")
      ->check(CLI::IsMember({"attention", "ffn", "both"}));
  bench->add_option("--group", flags->group, "The name of its group")->type_name("NAME");
  add_cluster_flags(bench, *flags);
}

void add_drain(CLI::App& app) {
  const auto [drain, flags] =
      add_command(app, "drain", "Take FFN ranks out of new dispatches, and wait until they are idle", run_drain);
  add_tool_flags(drain, *flags);
  drain->add_option("--group", flags->group, "Only ranks of this group")->type_name("NAME");
  drain->add_option("--rank", flags->rank, "This FFN rank of --group");
  drain->add_option("--node", flags->node, "The FFN ranks on this node")->type_name("NAME");
  drain->add_flag("--undo", flags->undo, "Give them work again");
  drain->add_option("--timeout", flags->timeout, "Seconds to wait")->check(CLI::Range(0.0, 86400.0));
}

void add_doctor(CLI::App& app) {
  const auto [doctor, flags] = add_command(
      app, "doctor", "Check this machine's set-up, and with --scheduler every path between the nodes", run_doctor);
  add_tool_flags(doctor, *flags);
}

void add_inline_rank(CLI::App& app) {
  const auto [command, flags] = add_command(app, "inline-rank", "", run_inline_rank);
  command->group("");  // Which hides it.
  command->add_option("--socket", flags->socket)->required();
  command->add_option("--user", flags->user)->required();
}

void add_check_config(CLI::App& app) {
  CLI::App* command = app.add_subcommand("check-config", "Check a configuration, and list the flags that it sets");
  const auto path = std::make_shared<std::string>(kSystemConfig);
  command->add_option("file", *path, "The configuration")->type_name("FILE");
  const CLI::Option* json = command->add_flag("--json")->description("Report in JSON");
  command->callback([path, json] { print_settings(read_checked_config(*path), !json->empty()); });
}

void add_commands(CLI::App& app) {
  app.option_defaults()->always_capture_default();
  add_daemons(app);
  add_up(app);
  add_demo(app);
  add_status(app);
  add_trace(app);
  add_bench(app);
  add_drain(app);
  add_doctor(app);
  add_check_config(app);
}

int run(int argc, char** argv) {
  CLI::App app("A transport daemon for attention-FFN disaggregation.", "afdlink");
  app.set_version_flag("--version", "afdlink " AFDLINK_VERSION);
  app.require_subcommand(0, 1);  // Requiring one would hide the name of a misspelt one.
  add_commands(app);
  add_inline_rank(app);
  app.add_subcommand("manual")->group("")->callback([&] { print_manual(app); });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (!app.get_subcommands().empty()) return 0;
  fmt::print(stderr, "{}", app.help());
  return 2;
}

}  // namespace
}  // namespace afdlink::cli

int main(int argc, char** argv) {
  try {
    return afdlink::cli::run(argc, argv);
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "%safdlink: %s\n", afdlink::cli::stderr_is_journal() ? "<3>" : "", error.what());
    return dynamic_cast<const afdlink::InvalidArgument*>(&error) != nullptr ? 2 : 1;
  }
}
