// An attention rank's StageLog. client/stage_log.cc is the same for the CPU.
#pragma once

#include "afdlink/kernels/gpu/headers.h"
#include "afdlink/kernels/gpu/launches.h"

namespace afdlink::gpu {

// For every thread of the first kernel of a request.
AFDLINK_DEVICE void note_start(const Stage& stage) {
  if (block_index() == 0 && thread_index() == 0) stage.state->next_started_ns = clock_ns();
}

AFDLINK_DEVICE uint64_t* log_entry(const RankMemory& rank, const Stage& stage) {
  return stage.log + StageLog{static_cast<uint64_t>(rank.peers)}.entry(stage.state->totals.exchanges);
}

// For one thread per reply that was read, while that is still mapped.
AFDLINK_DEVICE void log_reply(const RankMemory& rank, const Stage& stage, int ffn) {
  const RequestState& state = *stage.state;
  const HeaderFields& reply = state.replies[ffn];
  uint64_t* pairs = log_entry(rank, stage) + StageLog::kExchangeWords;
  store_shared(pairs + ffn, std::bit_cast<uint64_t>(reply.times));
  const uint64_t* detail = peer_slot(state.peers[ffn], stage.index) + SlotWords::kDetail;
  for (uint64_t others = reply.ranks & ~(uint64_t{1} << ffn); others != 0; others &= others - 1) {
    store_shared(pairs + lowest_bit(others),
                 std::bit_cast<uint64_t>(as_contributor(load_shared(detail++), reply.times)));
  }
}

// For one thread, after those.
AFDLINK_DEVICE void log_exchange(const RankMemory& rank, const Stage& stage) {
  RequestState& state = *stage.state;
  state.times.ranks = state.summed;
  for (int ffn = 0; ffn < rank.peers; ++ffn) {
    if (state.sources[ffn] == nullptr) continue;
    state.times.ranks |= uint64_t{1} << ffn;
    state.totals.reply_bytes += state.replies[ffn].payload_bytes;
  }
  state.totals.request_bytes += state.header.payload_bytes;
  state.times.finished_ns = clock_ns();
  uint64_t* entry = log_entry(rank, stage);
  AFDLINK_UNROLL
  for (const uint64_t word : std::bit_cast<std::array<uint64_t, StageLog::kExchangeWords>>(state.times))
    store_shared(entry++, word);
  store_shared(stage.log + StageLog::kRequestBytes, state.totals.request_bytes);
  store_shared(stage.log + StageLog::kReplyBytes, state.totals.reply_bytes);
  fence_system();
  store_shared(stage.log + StageLog::kExchanges, ++state.totals.exchanges);
}

}  // namespace afdlink::gpu
