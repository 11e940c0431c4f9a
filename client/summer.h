// Sums a reduce group's replies to the senders that this member has been dealt.
//
// The other members offer their replies, and the server holds those back for as long as this rank's may yet list them
// as contributors. If it cannot sum them all, it sends its own rows alone, the others follow, and the sender adds them
// up to the same bits.
#pragma once

#include "afdlink/client/batch_state.h"

namespace afdlink {

class Inbox;

class Summer {
 public:
  Summer(Inbox& inbox, Nanos patience);

  Nanos patience() const { return patience_; }
  bool sums(int sender, const Header& request) const {
    return members_ != own_ && request.mirrored && summer(sender) == own_;
  }
  // Where this rank's own rows wait for such a sender. Whoever holds that reply block may write them.
  std::byte* own_rows(int sender, int stage) const;
  // For the other senders: marks the reply if it need not travel.
  void offer(int sender, const Header& request, Header& reply) const;
  void wake_summer(BatchState& batch, int sender) const;

  // Answers the batch's senders whose rows are in `own_rows`. If a wait is interrupted, it does so before it throws.
  void answer(BatchState& batch);

 private:
  class Sum;

  uint64_t summer(int sender) const { return summer_of(members_, sender); }

  Inbox& inbox_;
  const Nanos patience_;
  const uint64_t own_;
  const uint64_t members_;
  const uint64_t block_bytes_;
  Mapping own_rows_;
};

}  // namespace afdlink
