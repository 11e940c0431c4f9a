#include "afdlink/daemon/server/probe.h"

#include <array>
#include <thread>

#include "afdlink/base/bits.h"
#include "afdlink/base/clock.h"
#include "afdlink/proto/messages.h"

namespace afdlink {
namespace {

// It runs on the control thread, so this is well short of the silence. A transfer that works takes microseconds.
constexpr Nanos kPatience = 250ms;

struct Landing final : Receiver {
  explicit Landing(const Region& memory) : region(memory) {}
  const Region* target(uint64_t /*name*/) override { return &region; }
  void on_header(std::span<const std::byte> /*header*/) override { landed = true; }

  const Region& region;
  bool landed = false;
};

}  // namespace

void probe_device(Transport& transport, int dma_buf, const Locality& device) {
  const std::unique_ptr<Region> source = transport.add_region(dma_buf, 2 * kProbeBytes, Region::Use::kSource);
  const std::unique_ptr<Region> region = transport.add_region(dma_buf, 2 * kProbeBytes, Region::Use::kTarget);
  const Nanos deadline = now() + kPatience;
  const auto await = [&](const auto& done) {
    for (bool late = false; !done(); std::this_thread::yield()) {
      if (std::exchange(late, now() > deadline))
        throw Unavailable("a test transfer did not arrive in {} ms", kPatience / 1ms);
    }
  };
  const RailMask near = transport.nearest(device) & transport.working_rails();
  const RailMask rails = near != 0 ? near : transport.working_rails();
  const std::unique_ptr<Connection> sender = transport.offer(rails & -rails);
  const std::unique_ptr<Connection> receiver = transport.answer(sender->address());
  await([&] { return receiver->ready(); });
  sender->confirm(receiver->address());
  await([&] { return sender->ready(); });

  const RegionKey key = region->key();
  const std::array ranges{Range{0, kProbeBytes}};
  const Write write{.source = source.get(),
                    .target = 1,
                    .target_key = key,
                    .target_base = kProbeBytes,
                    .ranges = ranges,
                    .header = bytes_of(kProbeBytes)};
  Landing landing(*region);
  await([&] {
    if (sender->writes_started() == 0) sender->write(write);
    for (Connection* end : {sender.get(), receiver.get()}) {
      end->poll(landing);
      if (end->failed()) throw Unavailable("a test transfer failed: {}", end->failure());
    }
    return landing.landed;
  });
}

}  // namespace afdlink
