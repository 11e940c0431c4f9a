// What no transport can beat by much: bare flags in shared memory, a bare socket, and memcpy.
#include <atomic>

#include "harness.h"

namespace afdlink::bench {
namespace {

// One direction of a shared-memory ping-pong.
class Mailbox {
 public:
  explicit Mailbox(uint64_t bytes)
      : bytes_(bytes), data_(shared_buffer(bytes)), flag_(shared_buffer(sizeof(uint64_t))) {}

  void send(const Mapping* own) {
    dirty(own != nullptr ? own->data() : data_.data(), bytes_);
    if (own != nullptr) std::memcpy(data_.data(), own->data(), bytes_);
    flag().store(++count_, std::memory_order_release);
  }

  void receive() {
    ++count_;
    while (flag().load(std::memory_order_acquire) != count_) {
    }
    touch(data_.data(), bytes_);
  }

 private:
  std::atomic<uint64_t>& flag() const { return *reinterpret_cast<std::atomic<uint64_t>*>(flag_.data()); }

  uint64_t bytes_;
  Mapping data_;
  Mapping flag_;
  uint64_t count_ = 0;
};

void shared_memory(const Run& run, bool copy) {
  Mailbox requests(run.request_bytes);
  Mailbox replies(run.reply_bytes);
  run_sides(
      [&] {
        const Mapping own = buffer(run.request_bytes);
        run.measure([&] {
          requests.send(copy ? &own : nullptr);
          replies.receive();
        });
      },
      [&] {
        const Mapping own = buffer(run.reply_bytes);
        run.repeat([&] {
          requests.receive();
          replies.send(copy ? &own : nullptr);
        });
      });
}

void send_all(const Stream& socket, const Mapping& memory) {
  dirty(memory.data(), memory.size());
  socket.write(memory.data(), memory.size());
}

void receive_all(const Stream& socket, const Mapping& memory) {
  socket.read(memory.data(), memory.size());
  touch(memory.data(), memory.size());
}

void tcp(const Run& run) {
  const std::array<Stream, 2> ends = tcp_pair();
  const Stream &near = ends[0], &far = ends[1];
  run_sides(
      [&] {
        const Mapping request = buffer(run.request_bytes);
        const Mapping reply = buffer(run.reply_bytes);
        run.measure([&] {
          send_all(near, request);
          receive_all(near, reply);
        });
      },
      [&] {
        const Mapping request = buffer(run.request_bytes);
        const Mapping reply = buffer(run.reply_bytes);
        run.repeat([&] {
          receive_all(far, request);
          send_all(far, reply);
        });
      });
}

// Reads and writes as many bytes in all as the four routed steps do.
void routed_memcpy(const Run& run) {
  const RoutedLayout layout = routed_layout(run.routed_group());
  const uint64_t wire = layout.value_bytes() + layout.scale_bytes();
  const uint64_t plain = layout.plain_row_bytes();
  const uint64_t per_token = (plain + wire) + (wire + layout.topk * wire) + (layout.topk * plain + plain) + 2 * plain;
  move_to_side(0);
  const Mapping source = buffer(run.tokens * per_token / 2);
  const Mapping target = buffer(source.size());
  run.measure([&] { std::memcpy(target.data(), source.data(), source.size()); });
}

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) {
  afdlink::bench::Run run(argc, argv);
  if (run.name == "flag") run.request_bytes = run.reply_bytes = 0;  // Shows how far apart the two cores are.
  if (run.name == "tcp") {
    afdlink::bench::tcp(run);
  } else if (run.name == "routed") {
    afdlink::bench::routed_memcpy(run);
  } else {
    afdlink::bench::shared_memory(run, run.name == "copy");
  }
}
