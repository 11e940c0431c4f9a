// Seeded specs, placements and routings, for the property tests of every back end.
#pragma once

#include <algorithm>
#include <random>

#include "afdlink/daemon/cli/workload.h"

namespace afdlink::test {

class RandomGroups {
 protected:
  int pick(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  Group random_group(Group group) {
    group.attention_ranks = pick(1, 3);
    group.ffn_ranks = pick(1, 5);
    group.hidden = std::array{pick(1, 40), pick(100, 700), 128 * pick(1, 40)}[pick(0, 2)];
    group.max_tokens = pick(1, 24);
    group.stages = pick(1, 3);
    group.dtype = static_cast<Float>(pick(0, 2));
    Moe moe{.experts = pick(1, 20), .topk = pick(1, 10), .wire = static_cast<Wire>(pick(0, 1))};
    if (pick(0, 1) == 1) {
      moe.placement.resize(group.ffn_ranks);
      for (int id = 0; id < moe.experts; ++id) {
        const int home = pick(0, group.ffn_ranks - 1);
        for (int rank = 0; rank < group.ffn_ranks; ++rank) {
          if (rank == home || pick(0, 3) == 0) moe.placement[rank].push_back(id);
        }
      }
      for (std::vector<int>& ids : moe.placement) std::ranges::shuffle(ids, random_);
    }
    moe.reduce_groups.resize(pick(0, 2));
    for (int rank = 0; rank < group.ffn_ranks && !moe.reduce_groups.empty(); ++rank) {
      if (pick(0, 4) != 0) moe.reduce_groups[pick(1, static_cast<int>(moe.reduce_groups.size())) - 1].push_back(rank);
    }
    group.moe = moe;
    return resolved(group);
  }

  // With gaps and repeats, and at times all on a few experts.
  workload::Tokens random_tokens(const Group& group) {
    workload::Tokens tokens(group, pick(0, group.max_tokens), random_());
    const int last = pick(0, 1) == 0 ? tokens.experts - 1 : std::min(2, tokens.experts - 1);
    for (int32_t& id : tokens.ids) id = pick(-1, last);
    return tokens;
  }

  std::mt19937_64 random_;
};

}  // namespace afdlink::test
