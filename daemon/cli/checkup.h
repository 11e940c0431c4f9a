// What `afdlink doctor` checks on one machine: the facts, and a pure function that judges them.
#pragma once

#include "afdlink/transport/verbs/choice.h"

namespace afdlink {

struct Machine {
  struct Gpu {
    std::string pci;
    std::vector<std::string> nearest_ports;
    bool shares_a_switch = false;  // With the first of them.
  };

  std::vector<PortInfo> ports;
  std::string why_no_ports;
  std::optional<uint64_t> memlock_bytes;  // Empty if no limit applies to this process.
  std::vector<Gpu> gpus;
  std::string isolated_cpus;
};

Machine inspect_this_machine();

struct Finding {
  enum class Level : uint8_t { kOk, kWarning, kError };  // A warning costs speed, and an error keeps RDMA from working.

  Level level = Level::kOk;
  std::string topic;
  std::string text;
  std::string remedy;
};

std::vector<Finding> examine(const Machine& machine);

}  // namespace afdlink
