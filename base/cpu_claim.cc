#include "afdlink/base/cpu_claim.h"

#include <hwloc.h>
#include <sched.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include "afdlink/base/topology.h"

namespace afdlink {
namespace {

constexpr off_t kRecordBytes = 256;

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;
Bitmap new_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

}  // namespace

std::vector<Core> allowed_cores() {
  const Topology topology(Topology::Detail::kCores);
  hwloc_topology_t raw = topology.get();
  const Bitmap allowed = new_bitmap();
  checked(hwloc_get_cpubind(raw, allowed.get(), HWLOC_CPUBIND_THREAD), "read the CPU affinity");
  std::map<int, std::vector<int>> by_id;
  for (const int cpu : cpus_in(allowed.get())) {
    hwloc_obj_t thread = hwloc_get_pu_obj_by_os_index(raw, cpu);
    if (thread == nullptr) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(raw, HWLOC_OBJ_CORE, thread);
    by_id[core == nullptr ? cpu : hwloc_bitmap_first(core->cpuset)].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(by_id.size());
  for (auto& [id, cpus] : by_id) cores.push_back({id, std::move(cpus)});
  return cores;
}

std::vector<int> parse_cpu_list(const std::string& list) {
  const Bitmap set = new_bitmap();
  // hwloc would allocate a bit for every CPU up to a huge number, so bound the digits first.
  bool plain = list.find_first_not_of("0123456789,-") == std::string::npos && !list.starts_with('-');
  int digits = 0;
  for (const char c : list) {
    digits = c >= '0' ? digits + 1 : 0;
    plain = plain && digits <= 4;
  }
  if (!plain || hwloc_bitmap_list_sscanf(set.get(), list.c_str()) < 0 || hwloc_bitmap_weight(set.get()) <= 0) {
    throw InvalidArgument("'{}' is not a list of CPUs below 10000, such as 2 or 0-3,8", list);
  }
  return cpus_in(set.get());
}

std::string format_cpu_list(std::span<const int> cpus) {
  const Bitmap set = new_bitmap();
  for (const int cpu : cpus) hwloc_bitmap_set(set.get(), cpu);
  std::string text(hwloc_bitmap_list_snprintf(nullptr, 0, set.get()), '\0');
  hwloc_bitmap_list_snprintf(text.data(), text.size() + 1, set.get());
  return text;
}

void pin_this_thread(std::span<const int> cpus) {
  if (cpus.empty()) return;
  std::vector<cpu_set_t> sets(*std::ranges::max_element(cpus) / CPU_SETSIZE + 1);
  const size_t bytes = sets.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, sets.data());
  checked(::sched_setaffinity(0, bytes, sets.data()), "set the CPU affinity");
}

CpuClaim::CpuClaim(const CpuRequest& request, const std::vector<Core>& allowed) {
  const std::string path = request.runtime_dir + "/cpus";
  file_ = Fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0660));
  if (!file_) throw Unavailable("cannot open {}: {}", path, errno_text());
  const std::string owner = fmt::format("{} (pid {})", request.owner, ::getpid());

  // One claimant at a time, so that whoever finds a core locked also finds its owner's name.
  checked(::flock(file_.get(), LOCK_EX), "lock the CPU claims");
  if (request.cpus.empty()) {
    for (size_t i = 0; i < static_cast<size_t>(request.cores); ++i) {
      const bool placed = i < request.near.size() && !request.near[i].empty() &&
                          claim_free(request, owner, allowed, parse_cpu_list(request.near[i]));
      if (!placed) claim_free(request, owner, allowed, {});
    }
  } else {
    claim_listed(request, owner, allowed);
  }
  ::flock(file_.get(), LOCK_UN);
}

bool CpuClaim::claim_free(const CpuRequest& request, const std::string& owner, const std::vector<Core>& allowed,
                          const std::vector<int>& among) {
  for (size_t i = 0; i < allowed.size(); ++i) {
    const Core& core = allowed[request.from_top ? allowed.size() - 1 - i : i];
    const bool eligible = among.empty() || std::ranges::count(among, core.id) != 0;
    if (!eligible || std::ranges::count(cores_, core.id, &Core::id) != 0 || !try_lock(core, owner)) continue;
    cores_.push_back(core);
    return true;
  }
  return false;
}

void CpuClaim::claim_listed(const CpuRequest& request, const std::string& owner, const std::vector<Core>& allowed) {
  std::vector<int> left = parse_cpu_list(request.cpus);
  for (Core core : allowed) {
    std::erase_if(core.cpus, [&](int cpu) { return std::erase(left, cpu) == 0; });
    if (core.cpus.empty()) continue;
    if (!try_lock(core, owner)) {
      throw Unavailable("{} cannot have CPU {}: {} holds that core; give them disjoint --cpus", owner,
                        format_cpu_list(core.cpus), owner_of(core));
    }
    cores_.push_back(std::move(core));
  }
  if (!left.empty()) {
    throw InvalidArgument("CPU {} is outside the cpuset that {} was given", format_cpu_list(left), request.owner);
  }
}

bool CpuClaim::try_lock(const Core& core, const std::string& owner) {
  struct flock lock {
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = core.id * kRecordBytes, .l_len = kRecordBytes
  };
  if (::fcntl(file_.get(), F_OFD_SETLK, &lock) < 0) return false;
  std::array<char, kRecordBytes> record{};
  owner.copy(record.data(), record.size() - 1);
  checked(::pwrite(file_.get(), record.data(), record.size(), lock.l_start), "record a CPU claim");
  return true;
}

std::string CpuClaim::owner_of(const Core& core) const {
  std::array<char, kRecordBytes> record{};
  checked(::pread(file_.get(), record.data(), record.size() - 1, core.id * kRecordBytes), "read a CPU claim");
  return record.data();
}

std::vector<int> CpuClaim::cpus() const {
  std::vector<int> all;
  for (const Core& core : cores_) all.insert(all.end(), core.cpus.begin(), core.cpus.end());
  return all;
}

}  // namespace afdlink
