// The one interface over every fabric: write byte ranges to a peer's region, then deliver a header once they are
// visible.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "afdlink/base/address.h"
#include "afdlink/base/topology.h"

namespace afdlink {

inline constexpr size_t kMaxRanges = 32;        // In one write.
inline constexpr size_t kMaxHeaderBytes = 768;  // In one write.
inline constexpr int kMaxRails = 16;
inline constexpr int kMaxQueuePairs = 4;  // Of one connection on one rail.

using RailMask = uint32_t;  // Bit i is Transport::rails()[i].
inline constexpr RailMask kAllRails = ~RailMask{0};

// The same bytes of a write's source and target, from their base offsets.
struct Range {
  uint64_t offset = 0;
  uint64_t bytes = 0;

  // Whether, from `base`, it is inside that many bytes.
  bool lies_within(uint64_t base, uint64_t size) const {
    return base <= size && offset <= size - base && bytes <= size - base - offset;
  }
  bool operator==(const Range&) const = default;
};

// What a peer needs to write to a region. Only its transport can read it.
using RegionKey = std::vector<uint8_t>;

// Memory that a transport can reach. Its user never gets a pointer to it.
class Region {
 public:
  enum class Use : uint8_t { kSource, kTarget };  // Only a target is writable by peers.

  virtual ~Region() = default;
  virtual RegionKey key() const = 0;
};

struct Write {
  const Region* source = nullptr;  // May be null if there are no ranges.
  uint64_t source_base = 0;
  uint64_t target = 0;  // The receiver's name for its region; see Receiver::target.
  std::span<const uint8_t> target_key;
  uint64_t target_base = 0;
  std::span<const Range> ranges;
  std::span<const std::byte> header;
};

class Receiver {
 public:
  // Null if there is no such region, which breaks the connection of a transport that places the bytes itself.
  virtual const Region* target(uint64_t name) = 0;
  // Every range of this write and of all earlier ones is visible.
  virtual void on_header(std::span<const std::byte> header) = 0;

 protected:
  ~Receiver() = default;
};

// A reliable, ordered, two-way connection. After set-up, one thread drives it, and none of its calls blocks or
// allocates until it fails. Once it is destroyed, nothing more lands from it.
class Connection {
 public:
  virtual ~Connection() = default;

  // Set-up: A calls Transport::offer. B calls Transport::answer with A's address, and waits until it is `ready`. A
  // calls `confirm` with B's address, and waits until it is `ready`. B may write once it knows that. No step blocks,
  // and each throws Unavailable if the two cannot reach each other. An address holds a token that the peer must show.
  virtual std::string address() const = 0;
  virtual void confirm(const std::string& answer) = 0;
  virtual bool ready() { return true; }
  // Those that reach the peer. Fixed once it is ready.
  virtual RailMask rails() const { return 1; }

  // Returns false, having done nothing, if the queue is full or the connection has failed. The header and the range
  // list are copied. The source must exist until this write has finished. Writes finish in order, but the ranges of
  // those that have not may land in any order.
  virtual bool write(const Write& write) = 0;
  // Any thread may read these.
  uint64_t writes_started() const { return started_.load(std::memory_order_relaxed); }
  uint64_t writes_finished() const { return finished_.load(std::memory_order_relaxed); }

  // Moves writes along in both directions. Returns whether anything happened.
  virtual bool poll(Receiver& receiver) = 0;

  // Every write has finished, and the next will be taken.
  virtual bool idle() const { return unfinished() == 0; }
  // While it is idle, `poll` has nothing to do unless `wake_fd` is readable, and costs a system call all the same.
  virtual bool follows_wake_fd() const { return false; }

  // To sleep: `arm`, `poll` once more, and wait for an edge on this descriptor.
  virtual int wake_fd() const = 0;
  virtual void arm() {}

  bool failed() const { return !failure_.empty(); }
  const std::string& failure() const { return failure_; }
  void fail(std::string reason) {
    if (!failed()) failure_ = std::move(reason);
  }

 protected:
  uint64_t unfinished() const { return writes_started() - writes_finished(); }
  void start_write() { started_.store(writes_started() + 1, std::memory_order_relaxed); }
  void finish_write() { finished_.store(writes_finished() + 1, std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> started_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  std::string failure_;
};

// One way out of a node: an RDMA port. TCP and UCX have one rail each, and count nothing.
struct Rail {
  std::string name;
  std::string trouble;  // Why it carries nothing at present.
  std::string cpus;     // Those near it, if that is known.
  // Since the transport was opened:
  uint64_t bytes = 0;
  uint64_t work_requests = 0;
  uint64_t doorbells = 0;
  uint64_t flushes = 0;
};

// For the control thread. It outlives its regions and connections. Calls throw Unavailable or InvalidArgument.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::string name() const = 0;
  virtual std::vector<Rail> rails() const = 0;
  virtual RailMask working_rails() const { return 1; }
  virtual RailMask nearest(const Locality& /*locality*/) const { return kAllRails; }
  // Follows the ports' events and turns strangers away. Call it a few dozen times a second.
  virtual void maintain() {}
  virtual uint64_t refusals() const { return 0; }  // Of strangers.

  // `fd` is a sealed memfd or a dma-buf. Writes from it and to it prefer the rails `near`.
  std::unique_ptr<Region> add_region(int fd, uint64_t bytes, Region::Use use, RailMask near = kAllRails);
  // The connection will use no other rails than these.
  virtual std::unique_ptr<Connection> offer(RailMask rails) = 0;
  virtual std::unique_ptr<Connection> answer(const std::string& offer) = 0;

 protected:
  virtual std::unique_ptr<Region> add_host_region(int memfd, uint64_t bytes, Region::Use use, RailMask near) = 0;
  virtual std::unique_ptr<Region> add_device_region(int dma_buf, uint64_t bytes, Region::Use use, RailMask near);
};

struct VerbsOptions {
  std::optional<int> gid_index;
  int traffic_class = 106;  // DSCP 26 with ECN, which RoCE fabrics commonly make lossless.
  int service_level = 0;
  int queue_pairs = 0;             // For each rail. Zero takes one for each port of a bond.
  bool flush_host_memory = false;  // As if it were a device's.
};

struct TransportOptions {
  std::string name = "auto";            // verbs, ucx, tcp, or auto: verbs if there is an RDMA device, and tcp.
  std::vector<std::string> interfaces;  // DEVICE, DEVICE:PORT or network interfaces. For ucx, as UCX names them.
  VerbsOptions verbs;
  HostPort listen{kLoopback};  // For tcp.
  std::string advertise;       // The host that peers dial, if it is another.
  std::function<void(const std::string&)> warn = [](const std::string&) {};
};

// In order of preference.
using Transports = std::vector<std::unique_ptr<Transport>>;
Transports open_transports(const TransportOptions& options);

}  // namespace afdlink
