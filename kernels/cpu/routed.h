// The four steps of a routed exchange on the CPU: pack, permute, reduce, combine. They take block addresses, know
// nothing of where the blocks live, and allocate nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "afdlink/kernels/routing.h"

namespace afdlink::kernels {

// ---- pack (attention)

// An id that is out of range, or that has no replica.
struct Unroutable {
  uint64_t token;
  int64_t id;
};

// Fills routes[tokens][topk], and for each token the mask of FFN ranks that need its row. A repeated id keeps its first
// place, with the weights added.
std::optional<Unroutable> route(const RoutedLayout& layout, const Routing& routing, const Replicas& replicas,
                                const Standing* standings, Route* routes, uint64_t* row_readers);

// Writes a request. With `scales`, `x` is quantised already.
void pack(const RoutedLayout& layout, const Route* routes, std::span<const uint64_t> row_readers, const std::byte* x,
          const float* scales, std::byte* block);

// ---- permute and reduce (FFN)

// What one request asks of one FFN rank. It is a private, checked copy: the sender may rewrite its block at any time.
class Selection {
 public:
  struct Pick {
    uint32_t local_expert;
    float weight;
    uint64_t row;  // The token offset: its row in the batch.
  };
  struct Token {
    uint32_t index;
    uint32_t picks;
  };

  Selection(uint64_t max_tokens, uint64_t topk, uint64_t local_experts);

  // Returns false if the routes are not valid, as in a torn request. `tokens` is at most `max_tokens`.
  bool read(const RoutedLayout& layout, const std::byte* block, uint64_t tokens, int ffn_rank);

  std::span<Pick> picks() { return picks_; }  // By token, then k.
  std::span<const Pick> picks() const { return picks_; }
  std::span<const Token> tokens() const { return tokens_; }  // Those with a pick; each has a row in the reply.
  const std::byte* rows() const { return rows_; }

 private:
  uint64_t local_experts_;
  std::vector<Pick> picks_;
  std::vector<Token> tokens_;
  const std::byte* rows_ = nullptr;
};

// A batch in the contiguous layout. `offsets` and `counts` have an entry per local expert.
struct Rows {
  std::span<int64_t> offsets;
  std::span<int64_t> counts;
  uint64_t total = 0;  // With padding.
};

// Gives each pick its row: by local expert, then in the order of `selections`, then by token. Each expert starts at a
// multiple of `align`, and so does the end.
void assign_rows(std::span<Selection* const> selections, uint64_t align, Rows& rows);

// Gathers the rows. Padding rows are zeros with scales of one.
void permute(const RoutedLayout& layout, std::span<Selection* const> selections, const Rows& rows, std::byte* tokens,
             float* scales);

// Writes one request's reply from the experts' outputs `y`, which has a row per row of the batch.
void reduce(const RoutedLayout& layout, const Selection& selection, const std::byte* y, std::byte* block);

// ---- combine (attention)

// replies[f] is FFN rank f's reply block, for every f in `row_readers`.
void combine(const RoutedLayout& layout, std::span<const uint64_t> row_readers,
             std::span<const std::byte* const> replies, std::byte* out);

}  // namespace afdlink::kernels
