#include "gpu/emulation/fibers.h"

#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <random>
#include <thread>
#include <vector>

namespace afdlink::gpu::emulation {
namespace {

constexpr size_t kStackBytes = 32 << 10;

// A place to continue from. ucontext only starts a fiber, since its switch costs a system call.
struct Context {
  std::array<void*, 5> registers;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

// Tell AddressSanitizer which stack is in use.
void leave_for([[maybe_unused]] const Context& next, [[maybe_unused]] void** fake_stack) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(fake_stack, next.stack, next.stack_bytes);
#endif
}

void arrive_from([[maybe_unused]] Context& previous, [[maybe_unused]] void* fake_stack) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack, &previous.stack, &previous.stack_bytes);
#endif
}

[[gnu::noinline, gnu::no_sanitize_address]] void jump(Context& next) { __builtin_longjmp(next.registers.data(), 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void switch_to(Context& own, Context& next,
                                                           ucontext_t* first_time = nullptr) {
  void* fake_stack = nullptr;
  leave_for(next, &fake_stack);
  if (__builtin_setjmp(own.registers.data()) == 0) {
    if (first_time != nullptr) ::setcontext(first_time);
    jump(next);
  }
  arrive_from(next, fake_stack);
}

struct Fiber {
  enum class State : uint8_t { kRunnable, kInWarp, kInBlock, kDone };

  std::unique_ptr<std::array<std::byte, kStackBytes>> stack =
      std::make_unique_for_overwrite<std::array<std::byte, kStackBytes>>();
  Context context{.stack = stack.get(), .stack_bytes = kStackBytes};
  State state = State::kDone;
  uint32_t word = 0;
};

class Block {
 public:
  void run(uint32_t block, uint32_t threads, uint32_t warp, bool backwards, const std::function<void()>& kernel);

  void pause(Fiber::State state) {
    Fiber& fiber = fibers_[thread];
    fiber.state = state;
    switch_to(fiber.context, scheduler_);
  }

  std::span<const uint32_t> exchange(uint32_t word) {
    fibers_[thread].word = word;
    pause(Fiber::State::kInWarp);
    return exchanged_;
  }

  uint32_t index = 0;
  uint32_t thread = 0;

 private:
  static void enter();
  void add_fiber();
  void run_warp(uint32_t first, uint32_t warp, bool backwards);

  const std::function<void()>* kernel_ = nullptr;
  Context scheduler_;
  std::deque<Fiber> fibers_;
  std::vector<uint32_t> exchanged_;
};

thread_local Block current;

void Block::enter() {
  arrive_from(current.scheduler_, nullptr);
  while (true) {
    current.pause(Fiber::State::kDone);
    (*current.kernel_)();
  }
}

void Block::add_fiber() {
  thread = fibers_.size();
  Fiber& fiber = fibers_.emplace_back();
  ucontext_t start;
  ::getcontext(&start);
  start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  ::makecontext(&start, enter, 0);
  switch_to(scheduler_, fiber.context, &start);
}

// Until each of its lanes is done or at the block's barrier.
void Block::run_warp(uint32_t first, uint32_t warp, bool backwards) {
  while (true) {
    uint32_t exchanging = 0;
    for (uint32_t step = 0; step < warp; ++step) {
      thread = first + (backwards ? warp - 1 - step : step);
      Fiber& fiber = fibers_[thread];
      if (fiber.state != Fiber::State::kDone) switch_to(scheduler_, fiber.context);
      exchanging += fiber.state == Fiber::State::kInWarp ? 1 : 0;
    }
    if (exchanging == 0) return;
    if (exchanging != warp) {
      (void)std::fprintf(stderr, "only %u lanes of a warp of block %u reached an exchange\n", exchanging, index);
      std::abort();
    }
    for (uint32_t lane = 0; lane < warp; ++lane) exchanged_[lane] = fibers_[first + lane].word;
  }
}

void Block::run(uint32_t block, uint32_t threads, uint32_t warp, bool backwards, const std::function<void()>& kernel) {
  while (fibers_.size() < threads) add_fiber();
  index = block;
  kernel_ = &kernel;
  exchanged_.resize(warp);
  for (Fiber& fiber : fibers_) fiber.state = Fiber::State::kRunnable;
  while (true) {
    for (uint32_t first = 0; first < threads; first += warp)
      run_warp(backwards ? threads - warp - first : first, warp, backwards);
    uint32_t waiting = 0;
    for (const Fiber& fiber : fibers_) waiting += fiber.state == Fiber::State::kInBlock ? 1 : 0;
    if (waiting == 0) return;
    if (waiting != threads) {
      (void)std::fprintf(stderr, "only %u threads of block %u reached a barrier\n", waiting, index);
      std::abort();
    }
  }
}

}  // namespace

void run_grid(uint32_t blocks, uint32_t threads, uint32_t warp, const std::function<void()>& kernel) {
  if (blocks == 0) std::abort();  // A GPU refuses that.
  static thread_local std::minstd_rand random;
  const bool backwards = random() % 2 == 0;
  for (uint32_t step = 0; step < blocks; ++step)
    current.run(backwards ? blocks - 1 - step : step, threads, warp, backwards, kernel);
}

uint32_t thread_index() { return current.thread; }
uint32_t block_index() { return current.index; }
void sync_block() { current.pause(Fiber::State::kInBlock); }
std::span<const uint32_t> exchange(uint32_t word) { return current.exchange(word); }

int64_t clock_ns() {
  if (current.thread == 0) std::this_thread::yield();
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

}  // namespace afdlink::gpu::emulation
