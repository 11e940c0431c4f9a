// The memory in which a GPU rank keeps its state between kernels, and through which it talks to its host threads.
// Everything starts as zeros. Kernels find peers and sequence numbers here, never in their arguments, so a captured
// graph stays right when peers come and go.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "afdlink/kernels/routing.h"
#include "afdlink/proto/header.h"

namespace afdlink::gpu {

using kernels::Standing;

inline constexpr int kMaxPeers = kMaxAttentionRanks;
// One per stage, and on an FFN rank as many again for batches that the host forms.
inline constexpr int kMaxWorkspaces = 2 * kMaxStages;

struct PeerSet {
  std::array<uint64_t, kMaxPeers / 64> words;

  constexpr bool has(int peer) const { return (words[peer / 64] >> peer % 64 & 1) != 0; }
  constexpr void add(int peer) { words[peer / 64] |= uint64_t{1} << peer % 64; }
};

// The blocks that a peer writes for this rank, one per stage. The addresses are null while there are none.
struct PeerEntry {
  const uint64_t* slots;
  const std::byte* payloads;
  uint64_t incarnation;
  uint64_t standing;
};

// Why a call on the GPU failed. The host turns it into the error that the same call would throw on the CPU.
struct Fault {
  enum class Code : uint32_t {
    kNone,
    kEarlier,        // Never recorded: an earlier fault has yet to be raised.
    kEnded,          // The rank is closed or refused, and knows why.
    kMapping,        // See Halt::kMapping.
    kTimeout,        // `value` nanoseconds, for `peers`.
    kUnroutable,     // Token `header.count` has expert id `value`.
    kNoRequest,      // The stage has no open request.
    kOtherRequest,   // It has one, in `header`, of another kind or size than the call is for.
    kCancelled,      //
    kLost,           // `peers` are needed and gone.
    kBadReply,       // From the one in `peers`: `header` is a failure, or malformed.
    kOtherContents,  // The message of the one in `peers` is `header`, which does not suit the call's destination.
    kReplaced,       //
  };

  Code code;
  int32_t stage;
  int32_t layer;
  int64_t value;
  PeerSet peers;
  Header header;
};

// Tells waiting kernels to exit.
enum class Halt : uint8_t {
  kNo,
  kMapping,  // A peer's memory must be mapped, and the driver will not do that while they run.
  kEnded,
};

// A request in a batch. Its sequence number is zero where a sender has none.
struct Pickup {
  uint64_t sequence;
  uint64_t incarnation;
  const std::byte* payload;
  uint32_t stage;
  uint32_t tokens;
  uint64_t readers;
  int64_t queued_ns;
  uint32_t wire_ns;
  bool mirrored;
};

constexpr Pickup pickup_of(const HeaderFields& request, const std::byte* payload, uint32_t stage, int64_t queued_ns) {
  return {request.sequence,      request.incarnation,  payload, stage, request.count, request.ranks, queued_ns,
          request.times.wire_ns, request.mirrored != 0};
}

// In pinned host memory.
struct Board {
  // ---- Written by the host
  uint64_t view_version;  // A sequence lock on the entries: twice the view's version, or odd.
  uint64_t acknowledged;  // How many faults have been raised to the caller.
  uint64_t halt;
  uint64_t undrained;
  std::array<uint64_t, kMaxFfnRanks / 8> standings;  // Of FFN ranks, a byte each.
  std::array<uint64_t, kMaxStages> cancelled;        // The serial of a request that is being given up.
  std::array<PeerEntry, kMaxPeers> peers;
  std::array<PeerEntry, kMaxFfnRanks> fellows;

  // ---- Written by the device
  alignas(128) uint64_t faults;
  Fault fault;  // The last of them. No other is recorded until it is acknowledged.
  // Not zero while a call may read peers' memory, which the host then keeps mapped if any view from this version on
  // has it.
  std::array<uint64_t, kMaxWorkspaces> in_use;
  std::array<uint64_t, kMaxWorkspaces> adopted;  // The number of the last batch that Adopt has taken over.
};

// The rest is in device memory.

struct Counters {
  uint64_t publications;
  uint64_t faults;
  uint64_t sums;
  uint64_t missed_sums;
};

// What the kernels of one call pass to each other.
struct Workspace {
  uint64_t view_version;  // Of `peers`, a copy of the board's.
  std::array<PeerEntry, kMaxPeers> peers;
  std::array<const std::byte*, kMaxPeers> sources;  // The payloads that the wait has accepted, or null.
  uint32_t finished_blocks;
};

// One stage of an attention rank.
struct RequestState : Workspace {
  HeaderFields header;  // As last published.
  uint64_t serial;      // The host's name for it.
  uint64_t needed;
  bool open;
  bool answered;  // The last wait succeeded.
  std::array<uint64_t, kMaxFfnRanks> reported_loss;
  std::array<uint64_t, kMaxFfnRanks> reply_versions;
  std::array<HeaderFields, kMaxFfnRanks> replies;
  std::array<uint32_t, 2 * kMaxFfnRanks> reply_rows;  // By column; see Stage.
  uint64_t summers;                                   // The ranks whose replies are their reduce groups' sums,
  uint64_t summed;                                    // and their other contributors.
  ExchangeTimes times;
  StageTotals totals;

  // Gathered while routing.
  int64_t next_started_ns;
  uint64_t next_needed;
  uint64_t next_undrained;
  uint32_t first_unroutable;  // The complement of its index, so that zero is none.
};

// One batch of an FFN rank.
struct BatchMemory : Workspace {
  int32_t layer;
  int64_t taken_ns;
  int64_t computed_ns;
  std::array<Pickup, kMaxPeers> pickups;
  std::array<uint32_t, kMaxPeers> first_rows;  // In the tokens layout.
  uint32_t served;                             // Tokens that have an expert here.
  uint32_t rows;                               // In use, with padding.
  std::array<uint32_t, kMaxPeers> malformed;
  std::array<HeaderFields, kMaxPeers> offers;  // What the wait has found so far; kNone where nothing.
  std::array<uint64_t, kMaxPeers> offer_versions;
  std::array<uint64_t, kMaxPeers> offer_shapes;
};

// Another member's reply.
struct Summand {
  const uint64_t* slot;
  const std::byte* payload;
  uint64_t version;
  PairTimes times;
};

// A batch's reply to one of the senders that this rank sums for.
struct SumState {
  enum Outcome : uint32_t { kUnwanted, kOpen, kMissed, kComplete };

  Outcome outcome;
  uint64_t fellows;                             // Whose `summands` are set.
  std::array<uint32_t, kMaxFfnRanks + 1> rows;  // By FFN rank, and after the last those of the sum.
  std::array<Summand, kMaxFfnRanks> summands;
  std::array<uint64_t, kMaxFfnRanks> detail;
};

// What an FFN rank remembers of one (sender, stage).
struct SenderState {
  uint64_t current;     // The ticket of the last request taken, in the order of the stream.
  uint64_t replied_to;  // The incarnation that the reply block names.
  uint64_t seen;        // The ticket of the last request seen, and when that first was.
  int64_t seen_ns;
  int64_t due_ns;  // If a batch has left that one behind: when it stops waiting for the other senders. Otherwise zero.
};

// An FFN rank's part in its reduce group.
struct SumShare {
  uint64_t members;
  uint32_t ffn_ranks;
  uint32_t senders;  // That it has been dealt.
  uint32_t first_sender;
  std::byte* own_rows;  // [senders][stages] blocks
  uint64_t* sums;       // These two are in the control area.
  uint64_t* missed_sums;

  constexpr int32_t sender(uint32_t turn) const { return first_sender + turn * size_of_set(members); }
  constexpr uint32_t turn(uint32_t sender) const { return sender / size_of_set(members); }
};

// The same for a rank's whole life, and so passed by value.
struct RankMemory {
  RoutedLayout layout;
  int32_t rank;
  int32_t peers;
  int32_t stages;
  uint64_t incarnation;
  Board* board;
  Counters* counters;
  uint64_t* publications;  // In the control area, like `slots`.
  uint64_t* slots;
  std::byte* outbox;
  uint64_t block_bytes;
  uint64_t peer_block_bytes;
  const uint64_t* reduce_groups;  // An attention rank's, if there are any.
  SumShare share;
};

// Stands for the dtypes and shapes of a dense message, so that a kernel can check many ranks' against its arguments.
class ShapeDigest {
 public:
  constexpr void add(uint64_t detail_word) {
    value_ = (value_ ^ detail_word) * 0x9e3779b97f4a7c15;
    value_ ^= value_ >> 29;
  }
  constexpr uint64_t value() const { return value_ | 1; }  // Zero is free to mean that no message is expected.

 private:
  uint64_t value_ = 0x243f6a8885a308d3;
};

}  // namespace afdlink::gpu
