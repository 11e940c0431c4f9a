#include "afdlink/daemon/server/route.h"

#include "afdlink/base/bits.h"

namespace afdlink {

PeerRoute::Choice PeerRoute::choose(std::span<const RailMask> working, int pollers) {
  improved_ = false;
  if ((working[0] & ~avoided_) == 0) {
    if (working.size() > 1) return {1, {working[1]}};
    avoided_ = 0;
    if (working[0] == 0) return {0, {kAllRails}};  // The transport then says what is wrong with each.
  }
  std::vector<RailMask> connections(pollers);
  for (const int rail : SetBits(working[0] & ~avoided_)) connections[rail % pollers] |= bit(rail);
  std::erase(connections, 0);
  return {0, connections};
}

void PeerRoute::avoid(RailMask rails, std::string reason) {
  avoided_ |= rails;
  reason_ = std::move(reason);
}

bool PeerRoute::trial_due(Nanos tick) {
  if (trying_) return false;
  waited_ += tick;
  if (waited_ < wait_) return false;
  waited_ = {};
  trying_ = true;
  return true;
}

void PeerRoute::end_trial(bool worked) {
  trying_ = false;
  improved_ = worked;
  wait_ = worked ? kFirstTrial : std::min(2 * wait_, kLastTrial);
  if (!worked) return;
  avoided_ = 0;
  reason_.clear();
}

}  // namespace afdlink
