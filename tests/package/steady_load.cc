// Keeps routed exchanges going on every stage, and fails on the first that is lost or wrong:
//
//   steady_load FFN_SOCKET
//
// The attention rank takes the default socket. For each line on standard input it does some more exchanges, and then
// prints how many it has done. It ends with its input.
#include <poll.h>

#include <thread>

#include "afdlink/base/socket.h"
#include "faults/exact_model.h"

namespace afdlink::test {
namespace {

constexpr int kExchangesPerLine = 30;

void serve(Ffn& ffn) {
  for (;;) {
    Batch batch = ffn.receive({.gather = false});
    answer_exactly(ffn, batch);
  }
}

void drive(Attention& attention) {
  const Group& group = attention.group();
  std::minstd_rand random;
  std::vector<std::optional<ExactRequest>> open(group.stages);
  for (int number = 0, report_at = -1;; ++number) {
    const int stage = number % group.stages;
    if (open[stage] && !open[stage]->combine(attention, stage, {})) throw Unavailable("result {} is wrong", number);
    open[stage].emplace(group, number, random).dispatch(attention, stage);
    if (number == report_at) {
      fmt::print("{}\n", number - group.stages + 1);
      (void)std::fflush(stdout);
    }
    if (number < report_at || !await_fd(STDIN_FILENO, POLLIN, 0s)) continue;
    if (char line = 0; ::read(STDIN_FILENO, &line, 1) != 1) return;
    report_at = number + kExchangesPerLine;
  }
}

// It exits, because the other thread may be waiting without end.
void run_and_exit(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    fmt::print(stderr, "steady_load: {}\n", error.what());
    std::_Exit(1);
  }
  std::_Exit(0);
}

void run(const char* ffn_socket) {
  const Group group{
      .name = "steady", .hidden = 256, .max_tokens = 8, .dtype = Float::kFloat32, .moe = Moe{.experts = 4, .topk = 2}};
  Attention attention(group, 0, {.timeout = 60s});
  FfnOptions options;
  options.socket = ffn_socket;
  Ffn ffn(group, 0, options);
  std::thread(run_and_exit, [&] { serve(ffn); }).detach();
  run_and_exit([&] {
    attention.wait_ready();
    drive(attention);
  });
}

}  // namespace
}  // namespace afdlink::test

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  afdlink::test::run_and_exit([&] { afdlink::test::run(argv[1]); });
}
