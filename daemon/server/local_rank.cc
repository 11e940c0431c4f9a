#include "afdlink/daemon/server/local_rank.h"

#include <algorithm>

namespace afdlink {
namespace {

Claim checked_claim(Claim claim) {
  check_range("the rank", claim.rank, 0, claim.group.ranks(claim.role) - 1);
  if (claim.incarnation == 0) throw InvalidArgument("an incarnation cannot be zero");
  return claim;
}

std::vector<Fd> checked_descriptors(std::vector<Fd> descriptors) {
  check_range("the number of a rank's descriptors", std::ssize(descriptors), 2, 2);
  return descriptors;
}

}  // namespace

LocalRank::LocalRank(Claim claim, std::vector<Fd> descriptors)
    : claim_(checked_claim(std::move(claim))),
      layout_(outbox_layout(claim_.group, claim_.role)),
      descriptors_(checked_descriptors(std::move(descriptors))),
      control_(control_fd(), layout_, Access::kRead),
      bell_(control_fd()) {
  // Its peers would refuse a bad outbox too, but then they would be the ones to fail.
  check_shared_memory(outbox_fd(), 0, layout_.outbox_bytes());
}

void LocalRank::register_outbox(Transport& transport) {
  if (!outbox_) outbox_ = transport.add_region(outbox_fd(), layout_.outbox_bytes(), Region::Use::kSource);
}

std::shared_ptr<LocalRank> find_rank(const LocalRanks& ranks, uint64_t incarnation) {
  const auto found = std::ranges::find(ranks, incarnation, [](const auto& rank) { return rank->claim().incarnation; });
  return found == ranks.end() ? nullptr : *found;
}

}  // namespace afdlink
