#include "afdlink/daemon/server/gauge.h"

#include <algorithm>

#include "afdlink/base/memory.h"
#include "afdlink/base/waiting.h"

namespace afdlink {
namespace {

constexpr uint64_t kWriteBytes = 1 << 20;
constexpr uint64_t kCheckBytes = 32 << 10;
constexpr uint64_t kWritesInFlight = 4;
constexpr Nanos kAnswerTimeout = 5s;

// One end asks, with a header of one byte. The other answers with its region's key, and a byte so that it is not
// empty as the header of a write is.
class Dialogue final : Receiver {
 public:
  Dialogue(Connection& connection, const Region& region, const std::atomic<bool>& stopping)
      : connection_(connection), region_(region), stopping_(stopping) {
    sleeper_.watch(connection.wake_fd(), true);
  }

  [[noreturn]] void answer() {
    RegionKey key = region_.key();
    key.push_back(0);
    for (uint64_t answered = 0;; ++answered) {
      await([&] { return heard_ > answered; });
      await([&] { return connection_.write({.header = std::as_bytes(std::span(key))}); });
    }
  }

  // The answer also shows that every earlier write has landed.
  Nanos ask() {
    const Nanos start = now();
    const std::array<std::byte, 1> question{};
    const uint64_t before = heard_;
    await([&] { return connection_.write({.header = question}); });
    await([&] { return heard_ > before; });
    return now() - start;
  }

  void write(uint64_t bytes) {
    const std::array ranges{Range{0, bytes}};
    await([&] {
      return connection_.writes_started() - connection_.writes_finished() < kWritesInFlight &&
             connection_.write({.source = &region_, .target = 1, .target_key = peer_key_, .ranges = ranges});
    });
  }

 private:
  const Region* target(uint64_t /*name*/) override { return &region_; }

  void on_header(std::span<const std::byte> header) override {
    if (header.empty()) return;
    const auto* first = reinterpret_cast<const uint8_t*>(header.data());
    peer_key_.assign(first, first + header.size() - 1);
    ++heard_;
  }

  void await(const auto& condition) {
    bool met = condition();
    const auto ready = [&] {
      const bool progress = connection_.poll(*this);
      met = met || condition();
      return progress || met || connection_.failed() || stopping_.load();
    };
    const auto sleep = [&](Nanos limit) {
      connection_.arm();
      return sleeper_.sleep(sleepers_, limit, ready);
    };
    while (!met) {
      if (!wait_until(kAnswerTimeout, ready, sleep))
        throw Unavailable("nothing came back in {} s", kAnswerTimeout / 1s);
      if (connection_.failed() || stopping_.load()) throw Unavailable("{}", connection_.failure());
    }
  }

  Connection& connection_;
  const Region& region_;
  const std::atomic<bool>& stopping_;
  Sleeper sleeper_;
  std::atomic<uint32_t> sleepers_ = 0;
  uint64_t heard_ = 0;
  RegionKey peer_key_;
};

Measurement carry_out(Gauge::Task task, Dialogue& dialogue, Nanos time_per_figure) {
  if (task == Gauge::Task::kAnswer) dialogue.answer();
  dialogue.ask();
  dialogue.write(kCheckBytes);
  std::vector<Nanos> trips{dialogue.ask()};
  if (task == Gauge::Task::kCheck) return {};

  for (const Nanos end = now() + time_per_figure; now() < end;) trips.push_back(dialogue.ask());
  std::ranges::sort(trips);
  const Nanos start = now();
  uint64_t bytes = 0;
  for (; now() < start + time_per_figure; bytes += kWriteBytes) dialogue.write(kWriteBytes);
  dialogue.ask();
  return {"", Seconds(trips[trips.size() / 2]) / 1us, static_cast<double>(bytes) / Seconds(now() - start).count()};
}

}  // namespace

Gauge::Gauge(Transport& transport, std::shared_ptr<DataConnection> data, Task task, Nanos time_per_figure)
    : region_(transport.add_region(create_shared_memory("afdlink-gauge", kWriteBytes).get(), kWriteBytes,
                                   task == Task::kAnswer ? Region::Use::kTarget : Region::Use::kSource)),
      data_(std::move(data)),
      result_(std::async(std::launch::async, [this, task, time_per_figure] {
        try {
          Dialogue dialogue(*data_->connection, *region_, stopping_);
          return carry_out(task, dialogue, time_per_figure);
        } catch (const Error& error) {
          return Measurement{error.what()};
        }
      })) {}

std::optional<Measurement> Gauge::take_result() {
  return result_.wait_for(0s) == std::future_status::ready ? std::optional(result_.get()) : std::nullopt;
}

}  // namespace afdlink
