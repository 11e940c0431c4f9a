// Runs a kernel on the calling thread, block after block, with a fiber for each GPU thread. A fiber runs until it meets
// the others at a barrier or in a warp's exchange. Blocks and fibers go forwards in some launches and backwards in
// others, so code that lacks a barrier meets both orders. It cannot check memory ordering.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace afdlink::gpu::emulation {

// Aborts if the threads of a block wait for each other in different places.
void run_grid(uint32_t blocks, uint32_t threads, uint32_t warp, const std::function<void()>& kernel);

uint32_t thread_index();
uint32_t block_index();
void sync_block();
// Every lane of the warp gives a word, and gets them all. They are valid until its next exchange.
std::span<const uint32_t> exchange(uint32_t word);
// Only a loop that polls reads the clock, so this also lets other threads of the machine run.
int64_t clock_ns();

}  // namespace afdlink::gpu::emulation
