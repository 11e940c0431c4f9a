// Runs the real scheduler, servers and ranks in one thread, on a simulated network, transport and clock. Each schedule
// interleaves their steps at random while it crashes, freezes, replaces and cuts them off. Then the faults stop, and
// every open exchange must complete just by being waited for. Every result is checked.
//
//   simulation FIRST_SEED COUNT
#include <spdlog/spdlog.h>

#include <algorithm>
#include <list>

#include "afdlink/daemon/server/server.h"
#include "afdlink/scheduler/scheduler.h"
#include "faults/exact_model.h"
#include "faults/simulated_transport.h"

namespace {
int64_t clock_ns = 0;
afdlink::test::Random identities;
}  // namespace

// These two replace the C library's, so that a seed decides everything.
extern "C" [[gnu::visibility("default")]] int clock_gettime(clockid_t /*clock*/, timespec* time) noexcept {
  ++clock_ns;
  *time = {clock_ns / 1'000'000'000, clock_ns % 1'000'000'000};
  return 0;
}

extern "C" ssize_t getrandom(void* buffer, size_t bytes, unsigned /*flags*/) {
  std::generate_n(static_cast<uint8_t*>(buffer), bytes, std::ref(identities));
  return static_cast<ssize_t>(bytes);
}

namespace afdlink::test {
namespace {

constexpr int kStages = 2;
constexpr int kRanks = 2;  // Of each role.
constexpr int kDenseValues = 96;
constexpr Seconds kNoWait{0};
constexpr const char* kSchedulerAddress = "scheduler:1";

struct Counts {
  int64_t exchanges = 0;
  int64_t faults = 0;
  int64_t fenced = 0;
};

struct Process {
  explicit Process(SimulatedNetwork::World& world) : network(world) {}
  virtual ~Process() = default;
  // One step of its own work. Returns whether that did anything.
  virtual bool work() { return false; }

  SimulatedNetwork network;
  std::string seat;  // What it is: two processes have the same one only while one replaces the other.
  int frozen_ticks = 0;
  bool in_a_call = false;  // Frozen there, with other processes' steps on top of its stack.
  bool exited = false;
};

class Schedule {
 public:
  Schedule(uint64_t seed, Counts& counts) : random(seed), counts_(counts) {}

  void run();
  bool chance(int one_in) { return random() % one_in == 0; }
  void completed() { ++counts_.exchanges; }
  // Lets the others run, and perhaps replace this process, while it is in the middle of reading a reply.
  void freeze_inside(Process& process);

  Random random;
  SimulatedNetwork::World world{random};
  SimulatedTransport transport{random};
  const Group group = resolved({.name = "g",
                                .attention_ranks = kRanks,
                                .ffn_ranks = kRanks,
                                .hidden = 32,
                                .max_tokens = 3,
                                .stages = kStages,
                                .dtype = Float::kFloat32,
                                .moe = Moe{.experts = 3,
                                           .topk = 1 + static_cast<int>(random() % 2),
                                           .placement = {{0, 1}, {1, 2}},
                                           .reduce_groups = {chance(2) ? std::vector{0, 1} : std::vector<int>()}},
                                .request_bytes = 1024,
                                .reply_bytes = 1024});
  bool stormy = true;
  int requests = 0;

 private:
  void start(const std::string& seat);
  void start_the_missing(int one_in);
  Process& any_process() {
    return **std::next(processes_.begin(), static_cast<ptrdiff_t>(random() % processes_.size()));
  }
  bool step(Process& process, bool control);
  void random_step();
  void settle();
  void tick();
  void fault();

  Counts& counts_;
  const int nodes_ = std::array{1, 2, 2, 2, 3, 3}[random() % 6];
  std::list<std::unique_ptr<Process>> processes_;
};

struct SchedulerProcess : Process {
  using Process::Process;
  Scheduler scheduler{network, kSchedulerAddress, "", 10 * kTick};
};

struct ServerProcess : Process {
  ServerProcess(Schedule& schedule, const std::string& node)
      : Process(schedule.world),
        server(network, {&schedule.transport}, poller, {kSchedulerAddress, node, node, node + ":0"}) {}
  bool work() override { return poller.poll(); }

  Poller poller;
  Server server;
};

// A dense reply repeats the request's number, and then one that stands for the process which answered.
class AttentionProcess : public Process {
 public:
  AttentionProcess(Schedule& schedule, int rank, const std::string& socket)
      : Process(schedule.world),
        schedule_(schedule),
        attention_(schedule.group, rank, {.socket = socket, .network = &network}) {}

  bool work() override {
    const int index = static_cast<int>(++turns_ % kStages);
    Stage& stage = stages_[index];
    try {
      attention_.check();
      if (!stage.open) return (schedule_.stormy || stage.calm_requests++ == 0) && begin(index);
      finish(index);
      stage.open = false;
      schedule_.completed();
      return true;
    } catch (const Timeout& error) {
      waiting_for = error.what();
    } catch (const RemoteError& error) {
      throw std::logic_error(fmt::format("wrong result: {}", error.what()));
    } catch (const PeerLost& error) {
      waiting_for = error.what();
      if (!stage.open) stage.calm_requests = 0;
    }
    if (stage.open && schedule_.stormy && schedule_.chance(12)) {  // Gives it up.
      if (schedule_.chance(2)) attention_.cancel(attention_.open_request(index));
      stage.open = false;
    }
    return false;
  }

  bool done() const {
    return std::ranges::all_of(stages_, [](const Stage& stage) { return !stage.open && stage.calm_requests > 0; });
  }

  std::string waiting_for;

 private:
  struct Stage {
    bool open = false;
    int calm_requests = 0;
    int number = 0;
    std::optional<ExactRequest> routed;
  };

  bool begin(int index) {
    Stage& stage = stages_[index];
    stage.number = ++schedule_.requests;
    stage.routed.reset();
    if (schedule_.chance(2)) {
      stage.routed.emplace(schedule_.group, stage.number, schedule_.random).dispatch(attention_, index);
    } else {
      const std::vector<int32_t> values(kDenseValues, stage.number);
      attention_.send(std::array{Tensor{values.data(), kInt32, {kDenseValues}}}, {.stage = index});
    }
    stage.open = true;
    return true;
  }

  void finish(int index) {
    const Stage& stage = stages_[index];
    bool right = true;
    const auto read = [&](Attention::Replies replies) {
      const auto values = [](const RankTensors& reply) { return static_cast<const int32_t*>(reply.tensors[0].data); };
      std::array<int32_t, kRanks> responders{};
      for (const RankTensors& reply : replies) responders[reply.rank] = values(reply)[1];
      schedule_.freeze_inside(*this);
      right = replies.size() == kRanks;
      for (const RankTensors& reply : replies) {
        for (int i = 0; i < kDenseValues; ++i)
          right = right && values(reply)[i] == (i % 2 == 0 ? stage.number : responders[reply.rank]);
      }
    };
    if (stage.routed) {
      right = stage.routed->combine(attention_, index, kNoWait);
    } else {
      attention_.wait(attention_.open_request(index), read, kNoWait);
    }
    if (!right) throw std::logic_error("wrong result");
  }

  Schedule& schedule_;
  Attention attention_;
  std::array<Stage, kStages> stages_;
  uint64_t turns_ = 0;
};

// It holds several batches, and answers them in any order.
class FfnProcess : public Process {
 public:
  FfnProcess(Schedule& schedule, int rank, const std::string& socket)
      : Process(schedule.world),
        schedule_(schedule),
        ffn_(schedule.group, rank, {{.socket = socket, .network = &network}, std::nullopt, kNoWait, kNoWait}),
        mark_(++schedule.requests) {}

  bool work() override {
    ffn_.check();
    if (held_.size() < 3 && !ffn_.pending().empty() && schedule_.chance(2) && receive()) return true;
    if (held_.empty()) return !schedule_.stormy && !ffn_.pending().empty() && receive();
    if (schedule_.stormy && schedule_.chance(2)) return false;
    const auto batch = std::next(held_.begin(), static_cast<ptrdiff_t>(schedule_.random() % held_.size()));
    if (batch->routed()) {
      answer_exactly(ffn_, *batch);
    } else if (!answer_dense(*batch)) {
      return true;
    }
    held_.erase(batch);
    return true;
  }

 private:
  bool receive() {
    try {
      held_.push_back(ffn_.receive({.gather = false, .timeout = kNoWait}));
      return true;
    } catch (const Timeout&) {
      return false;
    }
  }

  // Writes in place, and at times stops halfway, where it may crash. Returns whether it has answered.
  bool answer_dense(Batch& batch) {
    const int count = schedule_.stormy && schedule_.chance(3) ? kDenseValues / 2 : kDenseValues;
    std::array<Tensor, kRanks> tensors;
    std::vector<RankTensors> replies;
    for (const auto& [sender, request] : batch.tensors()) {
      const MutableTensor reply = ffn_.reserve(batch, sender, request)[0];
      const auto* numbers = static_cast<const int32_t*>(request[0].data);
      for (int i = 0; i < count; ++i) static_cast<int32_t*>(reply.data)[i] = i % 2 == 0 ? numbers[i] : mark_;
      tensors[sender] = reply;
      replies.push_back({sender, std::span(&tensors[sender], 1)});
    }
    if (count == kDenseValues) ffn_.respond(batch, replies);
    return count == kDenseValues;
  }

  Schedule& schedule_;
  Ffn ffn_;
  const int32_t mark_;
  std::list<Batch> held_;
};

// Seats are "S", a node's name "N0", or a rank "A0" or "F0".
void Schedule::start(const std::string& seat) {
  const std::string node = fmt::format("N{}", random() % nodes_);
  try {
    if (seat[0] == 'S') processes_.push_back(std::make_unique<SchedulerProcess>(world));
    if (seat[0] == 'N') processes_.push_back(std::make_unique<ServerProcess>(*this, seat));
    if (seat[0] == 'A') processes_.push_back(std::make_unique<AttentionProcess>(*this, seat[1] - '0', node));
    if (seat[0] == 'F') processes_.push_back(std::make_unique<FfnProcess>(*this, seat[1] - '0', node));
    processes_.back()->seat = seat;
  } catch (const Unavailable&) {  // That node's server is down.
  }
}

void Schedule::start_the_missing(int one_in) {
  processes_.remove_if([](const auto& process) { return process->exited; });
  for (const std::string seat : {"S", "N0", "N1", "N2", "A0", "A1", "F0", "F1"}) {
    const bool running = std::ranges::any_of(processes_, [&](const auto& process) { return process->seat == seat; });
    if (!running && (seat[0] != 'N' || seat[1] - '0' < nodes_) && (processes_.empty() || chance(one_in))) start(seat);
  }
}

bool Schedule::step(Process& process, bool control) {
  if (process.frozen_ticks > 0 || process.in_a_call || process.exited) return false;
  try {
    return control ? process.network.step() : process.work();
  } catch (const Unavailable& error) {
    const std::string_view reason = error.what();
    const bool replaced = reason.find("has been replaced") != std::string::npos;
    if (!replaced && !reason.starts_with("cannot attach")) throw;
    counts_.fenced += replaced ? 1 : 0;
    process.exited = true;
    return true;
  }
}

void Schedule::random_step() {
  const uint64_t choice = random() % 8;
  if (choice < 2) {
    for (int pieces = 0; pieces < 3; ++pieces) transport.step();
  } else {
    step(any_process(), choice < 5);
  }
}

void Schedule::settle() {
  for (int quiet_rounds = 0, rounds = 0; quiet_rounds < kStages && rounds < 1000; ++rounds) {
    bool progress = false;
    while (transport.step()) progress = true;
    for (const auto& process : processes_) {
      while (step(*process, true)) progress = true;
      progress = step(*process, false) || progress;
    }
    quiet_rounds = progress ? 0 : quiet_rounds + 1;
  }
}

void Schedule::tick() {
  clock_ns += kTick.count();
  for (const auto& process : processes_) {
    if (process->frozen_ticks > 0) {
      --process->frozen_ticks;
    } else if (!process->in_a_call && !process->exited) {
      try {
        process->network.tick();
      } catch (const Unavailable&) {  // A server whose predecessor the scheduler still believes in.
        process->exited = true;
      }
    }
  }
}

void Schedule::fault() {
  ++counts_.faults;
  Process& victim = any_process();
  const uint64_t kind = random() % 8;
  if (kind < 2) return chance(4) ? transport.stall_a_connection() : transport.break_a_connection();
  if (kind == 2) return victim.network.cut_a_connection();
  if (victim.in_a_call) return;
  if (kind < 6) {
    victim.exited = true;
    return start_the_missing(2);
  }
  victim.frozen_ticks = static_cast<int>(random() % 30);
  if (kind == 7 && (victim.seat[0] == 'A' || victim.seat[0] == 'F')) start(victim.seat);
}

void Schedule::freeze_inside(Process& process) {
  if (!stormy || !chance(4) || std::ranges::any_of(processes_, &Process::in_a_call)) return;
  process.in_a_call = true;
  if (chance(4)) {
    ++counts_.faults;
    start(process.seat);
    for (int ticks = 0; ticks < 14; ++ticks) {
      tick();
      for (int i = 0; i < 40; ++i) random_step();
      for (const auto& other : processes_) {
        while (step(*other, true)) {
        }
      }
    }
  }
  for (int i = 0; i < 300; ++i) random_step();
  process.in_a_call = false;
}

void Schedule::run() {
  start_the_missing(1);
  const int fault_every = 60 << random() % 5;
  for (int ticks = 0; ticks < 12; ++ticks) tick();  // The scheduler opens.
  for (int steps = 0; steps < 3000; ++steps) {
    random_step();
    if (chance(fault_every)) fault();
    if (chance(40)) {
      tick();
      start_the_missing(2);
    }
  }

  stormy = false;
  std::string stuck;
  for (int ticks = 0; ticks < 400; ++ticks) {
    start_the_missing(1);
    settle();
    stuck.clear();
    for (const auto& process : processes_) {
      const auto* attention = dynamic_cast<const AttentionProcess*>(process.get());
      if (attention != nullptr && !attention->done()) stuck = "stuck exchange: " + attention->waiting_for;
    }
    if (stuck.empty()) return;
    tick();
  }
  throw std::logic_error(stuck);
}

}  // namespace
}  // namespace afdlink::test

int main(int argc, char** argv) {
  uint64_t seed = 0;
  try {
    if (argc != 3) throw std::invalid_argument("usage: simulation FIRST_SEED COUNT");
    spdlog::set_level(spdlog::level::off);
    const uint64_t first = std::stoull(argv[1]);
    const uint64_t count = std::stoull(argv[2]);
    afdlink::test::Counts counts;
    for (seed = first; seed < first + count; ++seed) {
      identities.seed(seed);
      afdlink::test::Schedule(seed, counts).run();
    }
    fmt::print("{} schedules: {} exchanges, {} faults, {} ranks fenced\n", count, counts.exchanges, counts.faults,
               counts.fenced);
    return counts.exchanges > 0 && counts.faults > 0 ? 0 : 1;
  } catch (const std::exception& error) {
    (void)std::printf("seed %llu: %s\n", static_cast<unsigned long long>(seed), error.what());
    return 1;
  }
}
