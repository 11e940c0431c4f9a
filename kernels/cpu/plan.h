// Builds a batch's dispatch plan on the CPU.
#pragma once

#include <optional>
#include <vector>

#include "afdlink/proto/layout.h"

namespace afdlink::kernels {

// The token-offset allocator. From each sender's `tokens` and `local_ids` it sets the plan's token_offsets, reply_rows,
// sources, offsets, counts and rows. Rows go by local expert, then sender, then token; in the tokens layout, by sender
// and token alone. `sources` must have room for the layout's capacity.
void allocate_rows(afdlink_plan& plan, const Arrangement& arrangement);

// A plan and its arrays. They are a private, checked copy of the routes: a sender may rewrite its block at any time.
class PlanStorage {
 public:
  PlanStorage(const RoutedLayout& layout, int senders, int max_tokens, int experts);
  PlanStorage(const PlanStorage&) = delete;
  PlanStorage& operator=(const PlanStorage&) = delete;

  // Copies one request's routes, and returns how many are this rank's. Empty if they are not valid, as in a torn
  // request. `tokens` is at most `max_tokens`.
  std::optional<uint64_t> read(int sender, const std::byte* block, uint64_t tokens, int ffn_rank);
  void drop(int sender) { blocks_[sender] = {}; }

  afdlink_plan plan;

 private:
  RoutedLayout layout_;
  std::vector<afdlink_blocks> blocks_;
  std::vector<int32_t> local_ids_;
  std::vector<float> weights_;
  std::vector<int32_t> token_offsets_;
  std::vector<int32_t> reply_rows_;
  std::vector<int64_t> offsets_;
  std::vector<int64_t> counts_;
  std::vector<uint64_t> last_reader_;  // By expert: the number of the last token that had it.
  uint64_t tokens_read_ = 0;
};

}  // namespace afdlink::kernels
