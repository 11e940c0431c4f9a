// A dense exchange: copies into or out of blocks, each followed by one step of the protocol.
#pragma once

#include "afdlink/kernels/gpu/inbox.h"
#include "afdlink/kernels/gpu/pack.h"

namespace afdlink::gpu {

// Only the last few bytes of a tensor need the slow path, so they are a segment of their own.
constexpr uint64_t whole_chunks(const Transfer& transfer) { return transfer.bytes / sizeof(Chunk) * sizeof(Chunk); }
constexpr uint32_t segments_of(const Transfer& transfer) {
  return Segment::count(whole_chunks(transfer)) + (whole_chunks(transfer) != transfer.bytes);
}

template <typename Then>
constexpr uint32_t blocks_for(const Copy<Then>& launch) {
  uint64_t segments = 0;
  for (int i = 0; i < launch.count; ++i) segments += segments_of(launch.transfers[i]);
  return segments == 0 ? 1 : pieces(segments, kWarps);
}

template <typename Then>
AFDLINK_DEVICE void copy_segment(const Copy<Then>& launch) {
  uint32_t index = block_index() * kWarps + warp_in_block();
  int chosen = 0;
  while (chosen < launch.count && index >= segments_of(launch.transfers[chosen]))
    index -= segments_of(launch.transfers[chosen++]);
  if (chosen == launch.count) return;

  const Transfer& transfer = launch.transfers[chosen];
  const bool is_tail = index == Segment::count(whole_chunks(transfer));
  const uint64_t start = is_tail ? whole_chunks(transfer) : 0;
  const uint64_t bytes = is_tail ? transfer.bytes - start : whole_chunks(transfer);
  if (is_tail) index = 0;
  const bool own = transfer.peer == Transfer::kOwn;
  const auto base = reinterpret_cast<uintptr_t>(own ? nullptr : launch.workspace->sources[transfer.peer]);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): an address, or a peer's base plus an offset.
  const auto* source = reinterpret_cast<const std::byte*>(base + transfer.source + start);
  const Segment segment = own || base != 0 ? Segment::load(source, bytes, index) : Segment::filled(launch.filler);
  segment.store(transfer.target + start, bytes, index);
}

// Each of these is for every thread of the last block.

AFDLINK_DEVICE void follow(const Copy<NothingMore>& /*launch*/) {}

AFDLINK_DEVICE void follow(const Copy<PostRequest>& launch) {
  const auto& [stage, serial, header] = launch.then;
  if (thread_index() == 0) post_request(launch.rank, stage, header, header.ranks, serial, header.detail.data());
}

AFDLINK_DEVICE void follow(const Copy<FinishRequest>& launch) {
  if (!finish_request(launch.rank, launch.then.stage)) return;
  for (int i = 0; i < launch.count; ++i) fill_with_nans(launch.transfers[i].target, launch.transfers[i].bytes);
}

AFDLINK_DEVICE void follow(const Copy<FinishReading>& launch) {
  if (thread_index() == 0) finish_reading(launch.rank, launch.then.workspace);
}

AFDLINK_DEVICE void follow(const Copy<PostReplies>& launch) {
  const auto& [batch, chosen, header] = launch.then;
  const int sender = thread_index();
  if (sender == 0) finish_reading(launch.rank, batch.workspace);
  if (sender < launch.rank.peers && (sender == chosen || header.kind == Kind::kFailure)) {
    post_reply(launch.rank, batch, sender, header, header.detail.data());
  }
}

template <typename Then>
AFDLINK_DEVICE void run(const Copy<Then>& launch) {
  bool wanted = true;
  if constexpr (std::is_same_v<Then, PostReplies>)
    wanted = is_owed_reply(launch.rank, launch.then.batch, launch.then.sender);
  if constexpr (std::is_same_v<Then, PostRequest>) note_start(launch.then.stage);
  if (wanted) copy_segment(launch);
  if (is_last_block(&launch.workspace->finished_blocks, blocks_for(launch))) follow(launch);
}

}  // namespace afdlink::gpu
