// The networks that a suite can run on, between two nodes.
#pragma once

#include <cstdlib>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace afdlink::test {

struct Fabric {
  std::string transport;
  std::vector<std::string> interfaces;  // These three have a value for each node, or none.
  std::vector<std::string> hosts;
  std::vector<std::string> namespaces;
  int queue_pairs = 1;
  int pollers = 1;
};

inline std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
  return parts;
}

inline std::vector<std::string> list_in_environment(const char* name, const char* otherwise) {
  const char* value = ::secure_getenv(name);
  return split_at_commas(value == nullptr ? otherwise : value);
}

// AFDLINK_TEST_DEVICES names the two ends of one cable, and then of another. ipv4 and ipv6 need tests/rdma/namespaces.
inline Fabric fabric_named(const std::string& name) {
  std::vector<std::string> ends = list_in_environment("AFDLINK_TEST_DEVICES", "rxe0,rxe1,rxe2,rxe3");
  ends.resize(4);
  const std::vector<std::string> both{ends[0] + "," + ends[2], ends[1] + "," + ends[3]};
  const std::map<std::string, Fabric> fabrics{
      {"local", {"tcp"}},
      {"tcp", {"tcp"}},
      {"ipv4", {"tcp", {}, {"192.0.2.1", "192.0.2.2"}, {"near", "far"}}},
      {"ipv6", {"tcp", {}, {"2001:db8::1", "2001:db8::2"}, {"near", "far"}}},
      {"ucx_tcp", {"ucx", {"lo", "lo"}}},
      {"ucx_rc", {"ucx", {ends[0] + ":1", ends[1] + ":1"}}},
      {"verbs", {"verbs", {ends[0], ends[1]}}},
      {"bond", {.transport = "verbs", .interfaces = {ends[0], ends[1]}, .queue_pairs = 2}},
      {"rails", {"verbs", both}},
      {"pollers", {.transport = "verbs", .interfaces = both, .pollers = 2}}};
  return fabrics.at(name);
}

inline std::vector<std::string> fabrics_under_test(const char* by_default) {
  return list_in_environment("AFDLINK_TEST_FABRICS", by_default);
}

}  // namespace afdlink::test
