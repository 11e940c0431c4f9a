#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "afdlink/daemon/cli/checkup.h"
#include "afdlink/daemon/cli/commands.h"
#include "afdlink/proto/query.h"

namespace afdlink::cli {
namespace {

using Level = Finding::Level;
constexpr std::array kLevels{"ok", "warning", "error"};

struct Path {
  std::string from;
  std::string to;
  RailState rail;
  int number = 0;  // Among that transport's rails.
  Measurement result;
};

std::string remedy_for(const Path& path) {
  if (path.rail.transport != "verbs")
    return "check both servers' --host and --advertise, and let their ports through any firewall";
  return "run `afdlink doctor` on both nodes, ping between the two ports' addresses, and check the switches' MTU";
}

Measurement measure(const Node& from, const Node& to, int rail, const Ciphers& ciphers) {
  try {
    return survey_from(from, {to, rail}, ciphers);
  } catch (const Unavailable& error) {
    return {error.what()};
  }
}

// One at a time, so that they do not compete.
std::vector<Path> survey(const Cluster& cluster, const Ciphers& ciphers, std::vector<Finding>& findings) {
  std::vector<Path> paths;
  if (cluster.nodes.size() < 2) {
    findings.push_back({Level::kWarning, "cluster",
                        "the scheduler knows fewer than two nodes, so there is no path to try",
                        "start each server with this --scheduler and --secret-file, and read its log"});
  }
  for (const Node& from : cluster.nodes) {
    std::map<std::string, int> numbers;
    for (int index = 0; index < std::ssize(from.rails); ++index) {
      const RailState& rail = from.rails[index];
      const int number = numbers[rail.transport]++;
      if (!rail.trouble.empty()) {
        findings.push_back({Level::kWarning, "cluster", fmt::format("{} on {} {}", rail.name, from.name, rail.trouble),
                            "run `afdlink doctor` there"});
        continue;
      }
      for (const Node& to : cluster.nodes) {
        if (&to == &from) continue;
        const Path& path =
            paths.emplace_back(Path{from.name, to.name, rail, number, measure(from, to, index, ciphers)});
        if (path.result.failure.empty()) continue;
        findings.push_back({Level::kError, "path",
                            fmt::format("{} to {} on {}: {}", from.name, to.name, rail.name, path.result.failure),
                            remedy_for(path)});
      }
    }
  }
  return paths;
}

void print_matrices(const Cluster& cluster, const std::vector<Path>& paths) {
  std::map<std::string, std::map<std::pair<std::string, std::string>, std::string>> matrices;
  for (const auto& [from, to, rail, number, result] : paths) {
    matrices[fmt::format("{}, rail {}", rail.transport, number)][{from, to}] =
        result.failure.empty() ? fmt::format("{:.1f} / {:.3f}", result.round_trip_us, result.bytes_per_s / 1e9)
                               : "FAILED";
  }
  size_t width = 16;
  for (const Node& node : cluster.nodes) width = std::max(width, node.name.size() + 2);
  for (auto& [title, cells] : matrices) {
    fmt::print("\n{}: round trip in µs / GB/s, from the row's node to the column's\n{:{}}", title, "", width);
    for (const Node& to : cluster.nodes) fmt::print("{:>{}}", to.name, width);
    for (const Node& from : cluster.nodes) {
      fmt::print("\n{:<{}}", from.name, width);
      for (const Node& to : cluster.nodes)
        fmt::print("{:>{}}", cells.try_emplace({from.name, to.name}, "-").first->second, width);
    }
    fmt::print("\n");
  }
}

void print_json(const std::vector<Finding>& findings, const std::vector<Path>& paths) {
  using nlohmann::json;
  json report{{"findings", json::array()}, {"paths", json::array()}};
  for (const auto& [level, topic, text, remedy] : findings) {
    report["findings"].push_back(
        {{"level", kLevels[static_cast<int>(level)]}, {"topic", topic}, {"text", text}, {"remedy", remedy}});
  }
  for (const auto& [from, to, rail, number, result] : paths) {
    report["paths"].push_back({{"from", from},
                               {"to", to},
                               {"transport", rail.transport},
                               {"rail", rail.name},
                               {"failure", result.failure},
                               {"round_trip_us", result.round_trip_us},
                               {"bytes_per_s", result.bytes_per_s}});
  }
  fmt::print("{}\n", report.dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace

void run_doctor(const DoctorFlags& flags) {
  std::vector<Finding> findings = examine(inspect_this_machine());
  const Ciphers ciphers = tls_with_secret(flags.scheduler.empty() ? "" : flags.secret_file);
  const Cluster cluster =
      flags.scheduler.empty() ? Cluster() : query_scheduler(flags.scheduler, StatusQuery{}, ciphers);
  const std::vector<Path> paths = flags.scheduler.empty() ? std::vector<Path>() : survey(cluster, ciphers, findings);
  if (flags.json) {
    print_json(findings, paths);
  } else {
    for (const auto& [level, topic, text, remedy] : findings) {
      fmt::print("{:<9}{:<13}{}\n", kLevels[static_cast<int>(level)], topic, text);
      if (!remedy.empty()) fmt::print("{:<22}-> {}\n", "", remedy);
    }
    print_matrices(cluster, paths);
  }
  (void)std::fflush(stdout);
  if (const auto errors = std::ranges::count(findings, Level::kError, &Finding::level)) {
    throw Unavailable("the doctor found {} error{}", errors, errors == 1 ? "" : "s");
  }
}

}  // namespace afdlink::cli
