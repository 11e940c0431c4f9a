// Publishing and reading headers, by the same sequence lock as HeaderSlot. Each function is for one thread.
#pragma once

#include "afdlink/kernels/gpu/grid.h"
#include "afdlink/kernels/gpu/state.h"

namespace afdlink::gpu {

using FixedWords = std::array<uint64_t, Header::kFixedWords>;

AFDLINK_DEVICE uint64_t* own_slot(const RankMemory& rank, uint64_t block) {
  return rank.slots + block * SlotWords::kSize;
}
AFDLINK_DEVICE std::byte* own_payload(const RankMemory& rank, uint64_t block) {
  return rank.outbox + block * rank.block_bytes;
}
AFDLINK_DEVICE const uint64_t* peer_slot(const PeerEntry& peer, uint32_t stage) {
  return peer.slots + stage * SlotWords::kSize;
}

// Whatever this thread has seen written to the payload is visible to whoever reads this header. Host memory has no
// atomic addition from here, so the version and the count of publications both come from a counter on the device.
AFDLINK_DEVICE void publish(const RankMemory& rank, uint64_t block, const HeaderFields& header,
                            const uint64_t* detail = nullptr) {
  const uint64_t number = atomic_add(&rank.counters->publications, uint64_t{1}) + 1;
  uint64_t* slot = own_slot(rank, block);
  store_shared(slot, 2 * number - 1);
  fence_system();
  const auto words = std::bit_cast<FixedWords>(header);
  AFDLINK_UNROLL
  for (uint32_t i = 0; i < words.size(); ++i) store_shared(slot + SlotWords::kHeader + i, words[i]);
  for (uint32_t i = 0; i < header.detail_words; ++i) store_shared(slot + SlotWords::kDetail + i, detail[i]);
  fence_system();
  store_shared(slot, 2 * number);
  fence_system();
  store_shared(rank.publications, number);
}

// A copy of a peer's header.
struct Sighting {
  uint64_t version = 0;  // Zero if it was being rewritten.
  HeaderFields header;
  uint64_t shapes = 0;
  bool closed = false;
};

// `version` is what the caller has just polled.
AFDLINK_DEVICE Sighting read_header(const uint64_t* slot, uint64_t version) {
  if (version % 2 != 0) return {};
  fence_system();
  FixedWords words;
  AFDLINK_UNROLL
  for (uint32_t i = 0; i < words.size(); ++i) words[i] = load_shared(slot + SlotWords::kHeader + i);
  const uint64_t closed = load_shared(slot + SlotWords::kClosed);
  const auto header = std::bit_cast<HeaderFields>(words);
  if (header.detail_words > Header::kMaxDetailWords) return {};

  ShapeDigest shapes;
  constexpr uint32_t kAtOnce = 8;  // Each round is a trip over PCIe.
  for (uint32_t first = 0; first < header.detail_words; first += kAtOnce) {
    std::array<uint64_t, kAtOnce> detail;
    AFDLINK_UNROLL
    for (uint32_t i = 0; i < kAtOnce; ++i) detail[i] = load_shared(slot + SlotWords::kDetail + first + i);
    AFDLINK_UNROLL
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      if (first + i < header.detail_words) shapes.add(detail[i]);
    }
  }
  fence_system();
  return {load_shared(slot) == version ? version : 0, header, shapes.value(), closed == header.sequence};
}

// Empty unless the slot holds a reply to this request.
AFDLINK_DEVICE Sighting read_reply(const uint64_t* slot, uint64_t sequence, uint64_t incarnation) {
  const uint64_t version = load_shared(slot);
  if (load_shared(slot + SlotWords::kHeader) != sequence) return {};
  const Sighting reply = read_header(slot, version);
  return reply.header.sequence == sequence && reply.header.incarnation == incarnation ? reply : Sighting{};
}

// Adds to a total on the device, and shows it in the control area.
AFDLINK_DEVICE void add_to_total(uint64_t* total, uint64_t* shown, uint64_t amount) {
  store_shared(shown, atomic_add(total, amount) + amount);
}

// Records a fault, which `describe(Fault&)` fills in, unless an earlier one has yet to be raised.
template <typename Describe>
AFDLINK_DEVICE void record_fault(const RankMemory& rank, Fault::Code code, int32_t stage, Describe&& describe) {
  Board& board = *rank.board;
  const uint64_t raised = load_shared(&board.acknowledged);
  if (code == Fault::Code::kEarlier || atomic_max(&rank.counters->faults, raised + 1) != raised) return;
  fence_system();
  board.fault.code = code;
  board.fault.stage = stage;
  board.fault.peers = {};
  describe(board.fault);
  fence_system();
  store_shared(&board.faults, raised + 1);
}

// For a fault that is about one peer's message. The copy may be torn, and only ever becomes text.
AFDLINK_DEVICE void blame(Fault& fault, int peer, const uint64_t* slot) {
  fault.peers.add(peer);
  auto* words = reinterpret_cast<uint64_t*>(&fault.header);
  AFDLINK_NO_UNROLL
  for (uint32_t i = 0; i < sizeof(Header) / 8; ++i) words[i] = load_shared(slot + SlotWords::kHeader + i);
}

}  // namespace afdlink::gpu
