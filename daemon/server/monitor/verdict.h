// Names who holds a group up. Every rank waits for the slowest, so round trips tell nothing: this compares, among
// peers, only the spans that do not include waiting for others. Pure functions.
#pragma once

#include "afdlink/proto/messages.h"

namespace afdlink {

// Each rank of a group that is held, with its server's reading if there is one. It points into its arguments.
class GroupReadings {
 public:
  struct Rank {
    const Holder* holder = nullptr;
    const RankReading* reading = nullptr;
  };

  GroupReadings(const GroupState& group, const std::vector<Readings>& nodes);

  const std::string& name() const { return name_; }
  // In rank order.
  const std::vector<Rank>& ranks(Role role) const { return role == Role::kAttention ? attention_ : ffn_; }
  // That can be open at once.
  double most_requests() const;
  // What the attention ranks see of an FFN rank: the median of those that have `min_samples`. No samples if none has.
  PairReading seen(int ffn, int min_samples) const;

 private:
  std::string name_;
  std::vector<Rank> attention_;
  std::vector<Rank> ffn_;
};

Verdict judge(const GroupReadings& group);

// "850 µs", "12.3 ms"
std::string format_span(int64_t ns);

}  // namespace afdlink
