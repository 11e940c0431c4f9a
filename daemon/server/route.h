// What a server has learnt about reaching one peer, and so which transport and rails its next link takes. A pure state
// machine.
#pragma once

#include <algorithm>

#include "afdlink/base/clock.h"
#include "afdlink/transport/transport.h"

namespace afdlink {

class PeerRoute {
 public:
  static constexpr Nanos kFirstTrial = 1s;  // The wait doubles after each one that fails,
  static constexpr Nanos kLastTrial = 16s;  // up to this.

  struct Choice {
    size_t transport = 0;
    std::vector<RailMask> connections;
  };

  // `working` has the rails of each transport that the two share, best first. Rail i belongs to poller i % pollers.
  Choice choose(std::span<const RailMask> working, int pollers);
  // A link on the best transport could not be set up on these.
  void avoid(RailMask rails, std::string reason);
  const std::string& why_avoided() const { return reason_; }

  // Called at each tick while the link lacks some of the best transport's rails. Returns whether to try those now.
  bool trial_due(Nanos tick);
  void end_trial(bool worked);
  // One has worked, so the link is worth making again.
  bool improved() const { return improved_; }
  // A port has come or gone at either end.
  void reconsider() { wait_ = kFirstTrial; }

  // For how long a link may finish no write. A write that is merely huge gets through in the end, since this doubles
  // when a link stalls straight away.
  Nanos patience(Nanos silence) const { return silence * (2 << stalls_); }
  void note_stall(Nanos age, Nanos silence) { stalls_ = age < 2 * patience(silence) ? std::min(stalls_ + 1, 8) : 0; }

 private:
  RailMask avoided_ = 0;
  std::string reason_;
  Nanos wait_ = kFirstTrial;
  Nanos waited_{};
  bool trying_ = false;
  bool improved_ = false;
  int stalls_ = 0;
};

}  // namespace afdlink
