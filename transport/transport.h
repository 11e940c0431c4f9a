// The one interface over every fabric: write byte ranges to a peer's region, then deliver a header once they are
// visible.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace afdlink {

inline constexpr size_t kMaxRanges = 32;        // In one write.
inline constexpr size_t kMaxHeaderBytes = 768;  // In one write.

// The same bytes of a write's source and target, from their base offsets.
struct Range {
  uint64_t offset = 0;
  uint64_t bytes = 0;

  bool operator==(const Range&) const = default;
};

// What a peer needs to write to a region.
struct RegionKey {
  uint64_t address = 0;
  uint64_t key = 0;
};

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
  RegionKey target_key;
  uint64_t target_base = 0;
  std::span<const Range> ranges;
  std::span<const std::byte> header;
};

class Receiver {
 public:
  // For transports that place the bytes themselves. Null breaks the connection.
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

  // Set-up: A calls Transport::offer, B calls Transport::answer with A's address, and A calls `confirm` with B's. B may
  // write once it knows that A has confirmed.
  virtual std::string address() const = 0;
  virtual void confirm(const std::string& answer) = 0;

  // Returns false, having done nothing, if the queue is full or the connection has failed. The header and the range
  // list are copied. The source must exist until this write has finished. Writes finish in order.
  virtual bool write(const Write& write) = 0;
  uint64_t writes_started() const { return started_; }
  uint64_t writes_finished() const { return finished_; }

  // Moves writes along in both directions. Returns whether anything happened.
  virtual bool poll(Receiver& receiver) = 0;

  // To sleep: `arm`, `poll` once more, and wait for an edge on this descriptor.
  virtual int wake_fd() const = 0;
  virtual void arm() {}

  bool failed() const { return !failure_.empty(); }
  const std::string& failure() const { return failure_; }
  void fail(std::string reason) {
    if (!failed()) failure_ = std::move(reason);
  }

 protected:
  uint64_t started_ = 0;
  uint64_t finished_ = 0;

 private:
  std::string failure_;
};

// For the control thread. It outlives its regions and connections. Calls throw Unavailable or InvalidArgument.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::string name() const = 0;
  virtual std::string description() const = 0;  // With the device, for logs.
  virtual std::unique_ptr<Region> add_region(int fd, uint64_t bytes, Region::Use use) = 0;
  virtual std::unique_ptr<Connection> offer() = 0;
  virtual std::unique_ptr<Connection> answer(const std::string& offer) = 0;
};

struct TransportOptions {
  std::string name = "auto";  // verbs, tcp, or auto: verbs if it has an active port, and otherwise tcp.
  std::string interface;  // For verbs: DEVICE, DEVICE:PORT or a network interface. Empty takes the first active port.
  std::string host = "127.0.0.1";  // For tcp: where to listen.
};

struct OpenedTransport {
  std::unique_ptr<Transport> transport;
  std::string why_not_verbs;  // Set if auto fell back to tcp.
};

OpenedTransport open_transport(const TransportOptions& options);

}  // namespace afdlink
