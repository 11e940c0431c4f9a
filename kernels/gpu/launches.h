// The arguments of each kernel. All addresses are the device's.
//
//   dispatch  Pack                             send     Copy<PostRequest>
//   combine   AwaitReplies, Combine            wait     AwaitReplies, Copy<FinishRequest>
//   receive   Select or Adopt, Plan, Permute   or       Select or Adopt, Copy<FinishReading>
//   respond   Reduce; AwaitFellows, Sum        or       Copy<PostReplies>
#pragma once

#include <variant>

#include "afdlink/kernels/gpu/state.h"

namespace afdlink::gpu {

inline constexpr uint32_t kNanBytes = 0xffffffff;  // A NaN in every format, for the output of a call that has failed.

// ---- Attention

struct Stage {
  int32_t index;
  RequestState* state;
  uint64_t* row_readers;  // [max_tokens]
  // [max_tokens][columns]: where in each reply a token's row is. With reduce groups, an FFN rank has a second column
  // for when its reply is a sum.
  uint32_t* reply_rows;
  uint32_t columns;
  // In the control area:
  uint64_t* shared_row_readers;
  uint64_t* choosing;
  uint64_t* awaited;
  uint64_t* log;
};

struct Pack {
  RankMemory rank;
  Stage stage;
  kernels::Routing routing;
  kernels::Replicas replicas;
  const std::byte* x;
  const std::byte* scales;  // If `x` is quantised already.
  int32_t layer;
  uint64_t serial;
};

struct AwaitReplies {
  RankMemory rank;
  Stage stage;
  int64_t timeout_ns;
  Kind kind;
  uint32_t tokens;
  std::array<uint64_t, kMaxFfnRanks> shapes;  // Of dense replies.
};

struct Combine {
  RankMemory rank;
  Stage stage;
  uint32_t tokens;
  std::byte* out;
};

// Gives up the request with this serial, if it is the open one.
struct Withdraw {
  RankMemory rank;
  Stage stage;
  uint64_t serial;
};

// ---- FFN

// A tile is 32 consecutive tokens of one sender. It has a column per local expert, and a last one for any of them.
inline constexpr uint32_t kTileTokens = 32;

struct BatchPlan {
  int32_t workspace;
  BatchMemory* state;
  SenderState* senders;  // [attention ranks][stages]
  afdlink_plan plan;     // No sender brings more than its max_tokens. Its sources may be null.
  Arrangement arrangement;
  uint32_t* masks;  // [tiles][experts + 1]: which of the tile's tokens have that column.
  uint32_t* bases;  // The same: how many such tokens come before the tile. The last column counts by sender.
  // If the rank sums replies, for each sender that it has been dealt:
  Workspace* fellows;
  SumState* sums;
  uint64_t* row_writers;   // [tokens]: the members that have a row for it.
  uint32_t* summand_rows;  // [tokens][ffn ranks + 1]: where that is in each one's reply, and in the sum.

  constexpr uint32_t tiles_per_sender() const { return (plan.max_tokens + kTileTokens - 1) / kTileTokens; }
  constexpr uint64_t first_summand(uint32_t turn) const { return uint64_t{turn} * plan.max_tokens; }
  constexpr uint64_t token_room() const { return static_cast<uint64_t>(plan.senders) * plan.max_tokens; }
};

// Where the caller learns what a batch holds: int64 offsets[experts], counts[experts], live[senders], then the layer.
struct BatchIndex {
  int64_t* data;
  uint32_t experts;
  uint32_t senders;

  constexpr uint64_t size() const { return uint64_t{2} * experts + senders + 1; }
  constexpr int64_t* offsets() const { return data; }
  constexpr int64_t* counts() const { return data + experts; }
  constexpr int64_t* live() const { return counts() + experts; }
  constexpr int64_t& layer() const { return live()[senders]; }
};

// Forms a lockstep batch.
struct Select {
  RankMemory rank;
  BatchPlan batch;
  BatchIndex index;
  int64_t timeout_ns;
  int64_t catch_up_ns;
  int32_t stage;
  int32_t layer;
  bool any_layer;
  bool named_senders;
  Kind kind;
  uint64_t most_tokens;  // Of all senders together.
  PeerSet wanted;
  std::array<uint64_t, kMaxPeers> shapes;  // Of dense requests.
};

// Takes over a batch that the host has formed.
struct Adopt {
  RankMemory rank;
  BatchPlan batch;
  BatchIndex index;
  int32_t layer;
  const Pickup* pickups;
  uint64_t view_version;
  uint64_t number;
};

struct Plan {
  RankMemory rank;
  BatchPlan batch;
  BatchIndex index;
  uint64_t* expert_tokens;  // Totals by local expert, and their copy in the control area.
  uint64_t* shared_expert_tokens;
};

struct Permute {
  RankMemory rank;
  BatchPlan batch;
  RowTargets targets;
  bool lends_plan;  // The caller's kernel goes on reading the blocks.
};

struct Reduce {
  RankMemory rank;
  BatchPlan batch;
  const std::byte* y;  // Null if the replies are written already.
};

struct AwaitFellows {
  RankMemory rank;
  BatchPlan batch;
  int64_t patience_ns;
};

struct Sum {
  RankMemory rank;
  BatchPlan batch;
};

// ---- Dense

struct Transfer {
  static constexpr int32_t kOwn = -1;

  std::byte* target;
  uint64_t source;  // An address if `peer` is kOwn, and otherwise an offset in what the wait accepted from that peer.
  uint64_t bytes;
  int32_t peer;
};

// Copies, and then takes the step `Then`.
template <typename Then>
struct Copy {
  static constexpr int kMaxTransfers = 32;

  RankMemory rank;
  Workspace* workspace;
  uint32_t filler;  // Written in place of a peer's missing bytes.
  int32_t count;
  std::array<Transfer, kMaxTransfers> transfers;
  Then then;
};

struct NothingMore {};

struct PostRequest {
  Stage stage;
  uint64_t serial;
  Header header;
};

struct FinishRequest {
  Stage stage;
};

struct FinishReading {
  int32_t workspace;
};

// Nothing is copied for a sender that has moved on. A failure goes to every sender.
struct PostReplies {
  BatchPlan batch;
  int32_t sender;
  Header header;
};

using Launch =
    std::variant<Pack, AwaitReplies, Combine, Withdraw, Select, Adopt, Plan, Permute, Reduce, AwaitFellows, Sum,
                 Copy<NothingMore>, Copy<PostRequest>, Copy<FinishRequest>, Copy<FinishReading>, Copy<PostReplies>>;
static_assert(sizeof(Launch) <= 4096, "a kernel's arguments are limited to 4 KiB");

}  // namespace afdlink::gpu
