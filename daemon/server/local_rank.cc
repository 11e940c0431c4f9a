#include "afdlink/daemon/server/local_rank.h"

#include <algorithm>

namespace afdlink {
namespace {

Claim checked_claim(Claim claim) {
  check_range("the rank", claim.rank, 0, claim.group.ranks(claim.role) - 1);
  if (claim.incarnation == 0) throw InvalidArgument("an incarnation cannot be zero");
  constexpr size_t kMaxReasonBytes = 512;
  check_name("the rank's device", claim.memory.device);
  for (const std::string& text : {claim.memory.domain, claim.memory.reason, claim.memory.pci}) {
    if (!text.empty()) check_name("the description of a rank's memory", text, kMaxReasonBytes);
  }
  return claim;
}

std::vector<Fd> checked_descriptors(std::vector<Fd> descriptors, const Memory& memory) {
  check_range("the number of a rank's descriptors", std::ssize(descriptors), 2, memory.on_device() ? 3 : 2);
  return descriptors;
}

}  // namespace

LocalRank::LocalRank(Claim claim, std::vector<Fd> descriptors, std::vector<int> cpus)
    : claim_(checked_claim(std::move(claim))),
      layout_(outbox_layout(claim_.group, claim_.role)),
      descriptors_(checked_descriptors(std::move(descriptors), claim_.memory)),
      control_(control_fd(), layout_, Access::kRead),
      bell_(control_fd()),
      locality_{claim_.memory.pci, std::move(cpus)} {
  // Its peers would refuse a bad outbox too, but then they would be the ones to fail.
  if (!claim_.memory.on_device()) check_shared_memory(outbox_fd(), 0, layout_.outbox_bytes());
}

const Region* LocalRank::register_outbox(Transport& transport) {
  if (claim_.memory.on_device() && !gpu_direct()) {
    throw Unavailable("{} has a reader outside its domain, and its blocks are out of the NIC's reach ({})",
                      rank_name(claim_.role, claim_.rank), claim_.memory.reason);
  }
  std::unique_ptr<Region>& outbox = outboxes_[&transport];
  if (!outbox)
    outbox = transport.add_region(descriptors_.back().get(), layout_.outbox_bytes(), Region::Use::kSource,
                                  transport.nearest(locality_));
  return outbox.get();
}

std::optional<DeviceMemory> LocalRank::take_mirror_memory() {
  if (supplied_.empty()) {
    ++lacking_;
    return std::nullopt;
  }
  DeviceMemory memory = std::move(supplied_.back());
  supplied_.pop_back();
  return memory;
}

int LocalRank::order_mirror_memory() {
  const int more = std::max(std::exchange(lacking_, 0) - ordered_, 0);
  ordered_ += more;
  return more;
}

void LocalRank::supply_mirror_memory(std::vector<Fd>& descriptors) {
  if (ordered_ == 0 || descriptors.size() != 2) throw InvalidArgument("this is not the mirror memory that was ordered");
  --ordered_;
  supplied_.push_back({std::move(descriptors[0]), std::move(descriptors[1])});
}

std::shared_ptr<LocalRank> find_rank(const LocalRanks& ranks, uint64_t incarnation) {
  const auto found = std::ranges::find(ranks, incarnation, [](const auto& rank) { return rank->claim().incarnation; });
  return found == ranks.end() ? nullptr : *found;
}

}  // namespace afdlink
