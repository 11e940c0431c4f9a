// The verbs transport between two ports of this machine. tests/bench/perftest compares it with perftest.
//
//   bench_verbs speed PORTS PORTS          a header's round trip in µs, and MB/s in writes of 1 MiB
//   bench_verbs instructions PORTS PORTS   what the two servers' pollers execute for one routed request
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <sstream>
#include <thread>

#include "afdlink/daemon/server/gauge.h"

namespace afdlink {
namespace {

struct End {
  explicit End(const std::string& ports) {
    TransportOptions options{.name = "verbs"};
    std::istringstream list(ports);
    for (std::string port; std::getline(list, port, ',');) options.interfaces.push_back(port);
    transport = std::move(open_transports(options)[0]);
  }

  std::unique_ptr<Transport> transport;
  std::shared_ptr<DataConnection> data = std::make_shared<DataConnection>();
};

void connect(End& a, End& b) {
  a.data->connection = a.transport->offer(kAllRails);
  b.data->connection = b.transport->answer(a.data->connection->address());
  while (!b.data->connection->ready()) std::this_thread::yield();
  a.data->connection->confirm(b.data->connection->address());
  while (!a.data->connection->ready()) std::this_thread::yield();
}

void measure_speed(End& a, End& b) {
  const Gauge far(*b.transport, b.data, Gauge::Task::kAnswer);
  Gauge near(*a.transport, a.data, Gauge::Task::kMeasure, 2s);
  std::optional<Measurement> result;
  while (!(result = near.take_result())) std::this_thread::sleep_for(100ms);
  if (!result->failure.empty()) throw Unavailable("{}", result->failure);
  fmt::print("{:.1f} {:.1f}\n", result->round_trip_us, result->bytes_per_s / 1e6);
}

// The parent steps through whatever lies between these two signals.
void counted(const auto& action) {
  checked(::raise(SIGUSR1), "start counting");
  action();
  checked(::raise(SIGUSR2), "stop counting");
}

constexpr std::array kSteps{"nothing", "sender: find the ranges, post them and reap the completion",
                            "receiver: publish the header", "a poll that finds nothing"};
constexpr int kRounds = 5;

void transfer_under_count(End& a, End& b) {
  const Group group = resolved({.name = "bench",
                                .attention_ranks = 1,
                                .ffn_ranks = 8,
                                .hidden = 7168,
                                .max_tokens = 128,
                                .stages = 3,
                                .moe = Moe{.experts = 256, .topk = 8, .wire = Wire::kFp8E4m3}});
  const OutboxLayout layout = outbox_layout(group, Role::kAttention);
  std::vector<Fd> memory;
  memory.push_back(ControlArea::create(layout));
  memory.push_back(create_shared_memory("outbox", layout.outbox_bytes()));
  const ControlArea control(memory[0].get(), layout, Access::kWrite);
  const auto writer = std::make_shared<LocalRank>(Claim{.group = group, .incarnation = 1}, std::move(memory));
  const auto mirror = std::make_shared<Mirror>(*b.transport, kAllRails, group, Role::kAttention, std::nullopt);
  const ControlArea mirrored(mirror->control_fd(), mirror_layout(group, Role::kAttention), Access::kRead);
  const MirrorOffer offer{.mirror = mirror->id(), .readers = 0xff, .key = mirror->region().key()};

  Poller sender;
  Poller receiver;
  sender.install(
      {{{.feeds = {{std::make_shared<Feed>(), {offer, writer, nullptr, writer->register_outbox(*a.transport)}}},
         .data = a.data}}});
  receiver.install({{{.mirrors = {{mirror, {}}}, .data = b.data}}});
  receiver.poll();  // The token.
  std::fill_n(control.row_readers(0), group.max_tokens, 0xff);
  for (uint64_t sequence = 1; sequence <= kRounds; ++sequence) {
    control.slot(0).publish({{.sequence = sequence, .ranks = 0xff, .count = 128, .kind = Kind::kRouted}});
    ++control.head().publications;
    counted([] {});
    counted([&] { sender.poll(); });
    std::this_thread::sleep_for(500ms);
    if (a.data->connection->writes_finished() != sequence) throw Unavailable("a write outlasted its poll");
    counted([&] { receiver.poll(); });
    counted([&] { sender.poll(); });
    if (mirrored.slot(0).sequence() != sequence) throw Unavailable("a header took more than one poll");
  }
}

void count_instructions(pid_t child) {
  std::array<std::vector<int64_t>, kSteps.size()> counts;
  size_t step = 0;
  int64_t instructions = -1;
  int status = 0;
  while (::waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
    const int signal = WSTOPSIG(status);
    if (signal == SIGUSR2) counts[step++ % kSteps.size()].push_back(std::exchange(instructions, -1));
    if (signal == SIGUSR1 || signal == SIGTRAP) ++instructions;
    const bool ours = signal == SIGUSR1 || signal == SIGUSR2 || signal == SIGTRAP;
    ::ptrace(instructions < 0 ? PTRACE_CONT : PTRACE_SINGLESTEP, child, nullptr, ours ? 0L : signal);
  }
  if (status != 0) throw Unavailable("the transfers failed");
  for (std::vector<int64_t>& rounds : counts) std::ranges::sort(rounds);
  for (step = 1; step < kSteps.size(); ++step) {
    fmt::print("{:>6} {}\n", counts[step][kRounds / 2] - counts[0][kRounds / 2], kSteps[step]);
  }
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 3 || (arguments[0] != "speed" && arguments[0] != "instructions")) {
    throw InvalidArgument("usage: bench_verbs speed|instructions PORTS PORTS");
  }
  const bool counting = arguments[0] == "instructions";
  if (const pid_t child = counting ? checked(::fork(), "fork") : 0) return count_instructions(child);
  if (counting) checked(::ptrace(PTRACE_TRACEME), "be traced");
  End a(arguments[1]);
  End b(arguments[2]);
  connect(a, b);
  counting ? transfer_under_count(a, b) : measure_speed(a, b);
}

}  // namespace
}  // namespace afdlink

int main(int argc, char** argv) {
  try {
    afdlink::run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "bench_verbs: %s\n", error.what());
    return 1;
  }
}
