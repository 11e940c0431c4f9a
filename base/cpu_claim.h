// Keeps the scheduler and the servers of a node on disjoint cores.
//
// A claim is a lock on the core's record in <runtime directory>/cpus. The kernel drops it when the process dies, so
// there is nothing stale to clean up.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "afdlink/base/fd.h"

namespace afdlink {

// The CPUs (hardware threads) of one core.
struct Core {
  int id = 0;             // Its lowest CPU, whether or not we may run there.
  std::vector<int> cpus;  // Those that we may run on.
};

// The cores in this process's cpuset and affinity mask.
std::vector<Core> allowed_cores();

std::vector<int> parse_cpu_list(const std::string& list);  // "0-3,8"
std::string format_cpu_list(std::span<const int> cpus);
void pin_this_thread(std::span<const int> cpus);

struct CpuRequest {
  std::string runtime_dir;
  std::string owner;              // How refusals name this process.
  std::string cpus;               // A list; empty to take free cores.
  int cores = 1;                  // How many free cores to take.
  bool from_top = false;          // Servers start at the last core, away from the interrupts on the first.
  std::vector<std::string> near;  // For each of the first cores, a list of the CPUs that it had best be among.
};

class CpuClaim {
 public:
  // With a list, claims those CPUs' cores or throws. Without one, claims what is free, which may be nothing.
  CpuClaim(const CpuRequest& request, const std::vector<Core>& allowed);

  const std::vector<Core>& cores() const { return cores_; }
  std::vector<int> cpus() const;

 private:
  bool try_lock(const Core& core, const std::string& owner);
  std::string owner_of(const Core& core) const;
  bool claim_free(const CpuRequest& request, const std::string& owner, const std::vector<Core>& allowed,
                  const std::vector<int>& among);
  void claim_listed(const CpuRequest& request, const std::string& owner, const std::vector<Core>& allowed);

  Fd file_;
  std::vector<Core> cores_;
};

}  // namespace afdlink
