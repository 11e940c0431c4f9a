// The TCP data path. On the stream, a write is a Preamble, its ranges, its header, and then the bytes of each range.
#pragma once

#include <sys/uio.h>

#include <array>

#include "afdlink/base/memory.h"
#include "afdlink/transport/transport.h"

namespace afdlink {

class TcpRegion final : public Region {
 public:
  TcpRegion(int fd, uint64_t bytes, Use use)
      : mapping_(fd, 0, bytes, use == Use::kTarget ? Access::kWrite : Access::kRead), use_(use) {}

  RegionKey key() const override { return {}; }

  // Null unless the range, from `base`, lies inside and the region is meant for this use.
  std::byte* locate(Use use, uint64_t base, const Range& range) const {
    return range.lies_within(base, mapping_.size()) && use == use_ ? mapping_.data() + base + range.offset : nullptr;
  }

 private:
  Mapping mapping_;
  Use use_;
};

class TcpConnection : public Connection {
 public:
  bool write(const Write& write) override;
  bool poll(Receiver& receiver) override;
  bool follows_wake_fd() const override { return true; }
  int wake_fd() const override { return socket_.get(); }

 protected:
  Fd socket_;

 private:
  static constexpr size_t kQueueDepth = 128;
  // A write up to about this size arrives in one system call; the rest of a longer one goes straight to its target.
  static constexpr size_t kStagingBytes = 16 << 10;

  struct Preamble {
    uint64_t target;
    uint64_t target_base;
    uint32_t ranges;
    uint32_t header_bytes;

    size_t envelope_bytes() const { return sizeof(Preamble) + ranges * sizeof(Range) + header_bytes; }
  };

  // What is left to move of one write.
  class Pieces {
   public:
    void clear() { first_ = end_ = 0; }
    void add(void* data, size_t bytes);
    bool empty() const { return first_ == end_; }
    std::span<iovec> left() { return {pieces_.data() + first_, end_ - first_}; }
    void consume(size_t bytes);

   private:
    std::array<iovec, 1 + kMaxRanges> pieces_;
    size_t first_ = 0;
    size_t end_ = 0;
  };

  struct Outgoing {
    std::array<std::byte, sizeof(Preamble) + kMaxRanges * sizeof(Range) + kMaxHeaderBytes> envelope;
    Pieces pieces;
  };

  bool send_queued();
  bool receive();
  void deliver_staged(Receiver& receiver);
  bool open_incoming(Receiver& receiver);
  bool moved(ssize_t result);

  std::array<Outgoing, kQueueDepth> queue_;
  // The oldest unfinished write. It stays put while the queue is empty, which keeps that slot in cache.
  size_t front_ = 0;

  std::array<std::byte, kStagingBytes> staging_;
  std::span<std::byte> staged_;  // Received, and not yet looked at.
  bool incoming_open_ = false;
  Pieces incoming_;
  std::array<std::byte, kMaxHeaderBytes> incoming_header_;
  size_t incoming_header_bytes_ = 0;
};

}  // namespace afdlink
