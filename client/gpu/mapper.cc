#include "afdlink/client/gpu/mapper.h"

#include <algorithm>

#include "afdlink/client/background.h"
#include "afdlink/client/gpu/pinned.h"

namespace afdlink::gpu {
namespace {

// Longer than it takes to pin a few gigabytes, so a call that lasts this long is blocked rather than slow.
constexpr Nanos kBlocked = 1s;

template <size_t Words>
void store_words(void* target, const std::array<uint64_t, Words>& words) {
  for (size_t i = 0; i < Words; ++i) shared(static_cast<uint64_t*>(target)[i]).store(words[i]);
}

void show_peers(const std::vector<PeerView>& peers, PeerEntry* entries) {
  for (const PeerView& peer : peers) {
    PeerEntry entry{.incarnation = peer.incarnation, .standing = static_cast<uint64_t>(peer.standing())};
    if (peer.blocks) entry.slots = peer.blocks->device_slots(), entry.payloads = peer.blocks->payload(0);
    store_words(entries++, std::bit_cast<std::array<uint64_t, sizeof entry / 8>>(entry));
  }
}

}  // namespace

Mapper::Mapper(Device& device, Board& board, const OwnMemory& memory, uint64_t mirror_bytes)
    : device_(device), board_(board), memory_(memory), mirror_bytes_(mirror_bytes), thread_([this] { run(); }) {}

Mapper::~Mapper() {
  end();
  thread_.join();
  device_.synchronise();
}

// ---- The attachment's thread

void Mapper::map(std::shared_ptr<PeerBlocks> blocks) {
  const std::lock_guard lock(mutex_);
  to_map_.push_back(std::move(blocks));
  changed_.notify_one();
}

void Mapper::stock_mirrors(int count) {
  const std::lock_guard lock(mutex_);
  mirrors_wanted_ = count;
  changed_.notify_one();
  if (!mirrors_.empty()) signal_eventfd(news_.get());  // Left over from an earlier server.
}

std::optional<DeviceDescriptors> Mapper::take_mirror() {
  const std::lock_guard lock(mutex_);
  if (mirrors_.empty()) return std::nullopt;
  DeviceDescriptors mirror = std::move(mirrors_.back());
  mirrors_.pop_back();
  --mirrors_wanted_;
  return mirror;
}

std::string Mapper::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Mapper::show(const View& view) {
  std::array<Standing, kMaxFfnRanks> standings{};
  shared(board_.view_version).store(2 * view.version - 1);
  show_peers(view.peers, board_.peers.data());
  show_peers(view.fellows, board_.fellows.data());
  std::ranges::transform(std::span(view.peers).first(std::min(view.peers.size(), standings.size())), standings.begin(),
                         &PeerView::standing);
  store_words(&board_.standings, std::bit_cast<decltype(board_.standings)>(standings));
  if (view.peers.size() <= kMaxFfnRanks) shared(board_.undrained).store(view.undrained());
  shared(board_.view_version).store(2 * view.version);
}

void Mapper::tick() {
  const std::lock_guard lock(mutex_);
  blocked_for_ = has_work() ? blocked_for_ + kTick : 0s;
  update_halt();
}

void Mapper::end() {
  const std::lock_guard lock(mutex_);
  ended_ = true;
  update_halt();
  changed_.notify_one();
}

void Mapper::update_halt() {
  const Halt halt = ended_ ? Halt::kEnded : blocked_for_ >= kBlocked ? Halt::kMapping : Halt::kNo;
  shared(board_.halt).store(static_cast<uint64_t>(halt));
}

// ---- Its own thread

void Mapper::run() {
  become_background_thread("afdlink-mapper");
  std::unique_lock lock(mutex_);
  try {
    device_.enter_background();
    while (!ended_) {
      if (has_work()) {
        work(lock);
        continue;
      }
      lock.unlock();
      const bool released = release_one();
      lock.lock();
      if (!released) changed_.wait_for(lock, kMaxSleep, [this] { return ended_ || has_work(); });
    }
  } catch (const std::exception& error) {
    if (!lock) lock.lock();
    failure_ = error.what();
    signal_eventfd(news_.get());
  }
}

void Mapper::work(std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<PeerBlocks> blocks = to_map_.empty() ? nullptr : to_map_.front();
  lock.unlock();
  if (blocks) {
    mapped_.push_back(map_now(blocks));
    lock.lock();
    to_map_.pop_front();
  } else {
    // The descriptors keep it alive, and this rank maps it again as any other reader does.
    SharedAllocation mirror(device_, mirror_bytes_, true);
    mapped_.push_back({.payloads = mirror.buffer});
    lock.lock();
    mirrors_.push_back(std::move(mirror.descriptors));
  }
  if (!has_work() || blocked_for_ < kBlocked)
    blocked_for_ = {};  // Kernels that had to exit stay out until all is done.
  update_halt();
  signal_eventfd(news_.get());
}

Mapper::Mapped Mapper::map_now(const std::shared_ptr<PeerBlocks>& blocks) {
  const PeerBlocks::Origin& origin = blocks->origin();
  Mapped mapped{blocks, device_.pin(&origin.control.head(), origin.control.bytes())};
  mapped.payloads = origin.handle ? device_.import_shared(origin.handle.get(), shared_size(origin.allocation_bytes))
                                  : device_.pin(origin.payloads.data(), origin.payloads.size());
  blocks->place_on_device(mapped.control.get(), mapped.payloads.get() + (origin.handle ? origin.offset : 0));
  return mapped;
}

bool Mapper::release_one() {
  const auto is_unused = [&](Mapped& mapped) {
    if (!mapped.blocks) return true;
    if (mapped.blocks.use_count() > 1) return false;
    if (mapped.absent_from == 0) mapped.absent_from = shared(board_.view_version).load() / 2;
    // A kernel announces its version before it checks the board's, so either it is seen here or it sees a newer view.
    return std::ranges::none_of(board_.in_use, [&](uint64_t& word) {
      const uint64_t version = shared(word).load();
      return version != 0 && version < mapped.absent_from;
    });
  };
  const auto unused = std::ranges::find_if(mapped_, is_unused);
  if (unused == mapped_.end()) return false;
  mapped_.erase(unused);
  return true;
}

}  // namespace afdlink::gpu
