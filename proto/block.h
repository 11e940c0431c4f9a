// A rank's shared memory: a control area with one header per block, and an outbox with one payload per block.
// A mirror has the same form, with the `stages` blocks that its readers need.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "afdlink/base/memory.h"
#include "afdlink/base/waiting.h"
#include "afdlink/proto/group.h"
#include "afdlink/proto/header.h"

namespace afdlink {

// Covers shared memory, control messages and what servers put on a link. Peers must have the same one.
inline constexpr uint32_t kFormatVersion = 1;

// A header in shared memory, behind a sequence lock. The block's owner writes it; for a mirror, that is the server.
// Everything but the detail is in the first cache line, the one that readers poll.
class alignas(128) HeaderSlot {
 public:
  // Whatever was written to the payload before is visible to whoever reads this header.
  void publish(const Header& header) {
    const uint64_t writing = version_.load(std::memory_order_relaxed) | 1;
    version_.store(writing, std::memory_order_relaxed);
    const auto* source = reinterpret_cast<const std::byte*>(&header);
    for (size_t i = 0, used = header.used_words(); i < used; ++i) {
      uint64_t word = 0;
      std::memcpy(&word, source + i * sizeof word, sizeof word);
      // Shapes seldom change, and left alone they stay in the readers' caches.
      if (words_[i].load(std::memory_order_relaxed) != word) words_[i].store(word, std::memory_order_release);
    }
    version_.store(writing + 1, std::memory_order_release);
  }

  // Copies the header and returns its version, or 0 if there is none or it is being rewritten.
  uint64_t read(Header& header) const {
    const uint64_t before = version();
    if (before % 2 != 0) return 0;
    load_words(header, 0, Header::kFixedWords);
    if (header.detail_words > Header::kMaxDetailWords) return 0;
    load_words(header, Header::kFixedWords, header.used_words());
    return version() == before ? before : 0;
  }

  uint64_t version() const { return version_.load(); }
  // A cheap look, to tell whether `read` is worth calling.
  uint64_t sequence() const { return words_[0].load(); }

  // The sender has every reply to this request, so nobody need serve or forward it.
  void close(uint64_t sequence) { closed_.store(sequence, std::memory_order_release); }
  bool is_closed(uint64_t sequence) const { return closed_.load(std::memory_order_acquire) == sequence; }

  // For a reply block's owner: the tickets of the requests that it last took and answered there.
  std::atomic<uint64_t>& taken() { return taken_; }
  std::atomic<uint64_t>& answered() { return answered_; }
  // In an FFN rank's first slot: not zero while it waits for the replies of its reduce group.
  std::atomic<uint64_t>& summing() { return summing_; }
  bool is_summing() const { return summing_.load() != 0; }

 private:
  void load_words(Header& header, size_t first, size_t end) const {
    auto* target = reinterpret_cast<std::byte*>(&header);
    for (size_t i = first; i < end; ++i) {
      const uint64_t word = words_[i].load(std::memory_order_acquire);
      std::memcpy(target + i * sizeof word, &word, sizeof word);
    }
  }

  std::atomic<uint64_t> version_;  // Odd while the header is being written.
  std::array<std::atomic<uint64_t>, sizeof(Header) / 8> words_;
  alignas(128) std::atomic<uint64_t> closed_;  // Apart, so that closing does not disturb those who poll.
  std::atomic<uint64_t> taken_;
  std::atomic<uint64_t> answered_;
  std::atomic<uint64_t> summing_;

  static void check_layout() {
    static_assert(offsetof(HeaderSlot, words_) == SlotWords::kHeader * 8);
    static_assert(offsetof(HeaderSlot, closed_) == SlotWords::kClosed * 8);
    static_assert(offsetof(HeaderSlot, taken_) == SlotWords::kTaken * 8);
    static_assert(offsetof(HeaderSlot, answered_) == SlotWords::kAnswered * 8);
    static_assert(offsetof(HeaderSlot, summing_) == SlotWords::kSumming * 8);
  }
};
static_assert(sizeof(HeaderSlot) == SlotWords::kSize * 8);

// Which FFN ranks one of an attention rank's stages depends on, so that a drain can tell when nothing waits on a rank.
struct alignas(64) Dependence {
  // While a dispatch chooses its readers: a version no newer than that of the view which it uses. Otherwise zero.
  std::atomic<uint64_t> choosing;
  std::atomic<uint64_t> readers;  // Of the open request.
};

// What a rank has met with since it attached.
struct Tally {
  // An attention rank's waits that ended in Timeout, PeerLost and RemoteError.
  std::atomic<uint64_t> timeouts;
  std::atomic<uint64_t> losses;
  std::atomic<uint64_t> remote_errors;
  // The replies that an FFN rank was to sum for its reduce group: those that it did, and those that went one by one.
  std::atomic<uint64_t> sums;
  std::atomic<uint64_t> missed_sums;
};

// The start of a control area. Only its owner writes it, except that others ring its bell.
struct ControlHead {
  alignas(128) uint32_t format_version;
  alignas(128) Bell bell;  // A server's poller uses only its count of sleepers.
  // Changed after each publish, so that the server polls one word per rank instead of every header.
  alignas(128) std::atomic<uint64_t> publications;
  // Only its owner reads these. They are here because its GPU may be the one that writes them.
  alignas(128) std::array<Dependence, kMaxStages> dependences;
  alignas(128) Tally tally;
};
static_assert(sizeof(ControlHead) == 1536 && offsetof(ControlHead, publications) == 256);

// An attention rank has a block per stage. An FFN rank has `stages` consecutive blocks per attention rank.
struct OutboxLayout {
  uint64_t blocks = 0;
  uint64_t block_bytes = 0;
  uint64_t rows_per_block = 0;  // For which the control area lists the readers; zero for replies and mirrors.
  uint64_t log_words = 0;

  uint64_t outbox_bytes() const { return blocks * block_bytes; }
  uint64_t total_bytes() const { return control_bytes() + outbox_bytes(); }
  uint64_t control_bytes() const {
    return sizeof(ControlHead) + blocks * (sizeof(HeaderSlot) + rows_per_block * sizeof(uint64_t)) +
           log_words * sizeof(uint64_t);
  }
};

OutboxLayout outbox_layout(const Group& group, Role writer);
OutboxLayout mirror_layout(const Group& group, Role writer);

// The most shared memory that a rank can take up on its node: its outbox, and a mirror of each peer.
uint64_t node_bytes(const Group& group, Role role);

// Where, among a writer's blocks, those for one reader start.
inline uint64_t first_block(const Group& group, Role writer, int reader) {
  return writer == Role::kFfn ? static_cast<uint64_t>(reader) * group.stages : 0;
}

inline StageLog stage_log(const Group& group) { return {static_cast<uint64_t>(group.ffn_ranks)}; }

// A mapped control area: ControlHead, HeaderSlot[blocks], the log, then uint64_t[blocks][rows_per_block].
class ControlArea {
 public:
  static Fd create(const OutboxLayout& layout);
  // Throws InvalidArgument if the memory is not a control area of this version and size.
  ControlArea(int fd, const OutboxLayout& layout, Access access);

  ControlHead& head() const { return *reinterpret_cast<ControlHead*>(mapping_.data()); }
  uint64_t bytes() const { return mapping_.size(); }
  uint64_t offset_of(const void* field) const { return static_cast<const std::byte*>(field) - mapping_.data(); }
  HeaderSlot& slot(uint64_t block) const {
    return reinterpret_cast<HeaderSlot*>(mapping_.data() + sizeof(ControlHead))[block];
  }
  // An attention rank has a StageLog per stage here, and an FFN rank the number of tokens that each local expert has
  // had.
  std::atomic<uint64_t>* log() const { return reinterpret_cast<std::atomic<uint64_t>*>(&slot(layout_.blocks)); }
  // For each row of a routed request, the mask of FFN ranks that need it. The server chooses byte ranges from these.
  uint64_t* row_readers(uint64_t block) const {
    return reinterpret_cast<uint64_t*>(log() + layout_.log_words) + block * layout_.rows_per_block;
  }

 private:
  OutboxLayout layout_;
  Mapping mapping_;
};

// Another rank's bell. Only this much of its control area is mapped for writing.
class RemoteBell {
 public:
  explicit RemoteBell(int control_fd) : mapping_(control_fd, 0, sizeof(ControlHead), Access::kWrite) {}
  void ring() const { reinterpret_cast<ControlHead*>(mapping_.data())->bell.ring(); }

 private:
  Mapping mapping_;
};

}  // namespace afdlink
