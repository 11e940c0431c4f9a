#include "faults/simulated_transport.h"

#include <algorithm>
#include <cstring>
#include <optional>

namespace afdlink::test {
namespace {

constexpr uint64_t kPieceBytes = 128;

// Part of a range, or a header.
struct Piece {
  uint64_t source = 0;
  uint64_t source_offset = 0;
  uint64_t target = 0;
  uint64_t target_offset = 0;
  std::vector<std::byte> bytes;
  bool is_header = false;
};

uint64_t id_of(std::span<const uint8_t> key) {
  uint64_t id = 0;
  std::memcpy(&id, key.data(), sizeof id);
  return id;
}

}  // namespace

// One direction of a connection.
struct SimulatedTransport::Wire {
  SimulatedConnection* sender = nullptr;  // Null once destroyed.
  SimulatedConnection* receiver = nullptr;
  bool stuck = false;
  bool stalled = false;
  std::deque<Piece> unread;
  std::deque<Piece> on_the_way;
  std::deque<std::vector<std::byte>> headers;
};

class SimulatedTransport::SimulatedRegion final : public Region {
 public:
  SimulatedRegion(uint64_t id, std::shared_ptr<Mapping> mapping) : id_(id), mapping_(std::move(mapping)) {}
  RegionKey key() const override {
    const auto* first = reinterpret_cast<const uint8_t*>(&id_);
    return {first, first + sizeof id_};
  }

 private:
  uint64_t id_;
  std::shared_ptr<Mapping> mapping_;
};

class SimulatedTransport::SimulatedConnection final : public Connection {
 public:
  explicit SimulatedConnection(SimulatedTransport& transport)
      : transport_(transport), address_(std::to_string(transport.next_id_++)) {
    transport.offers_[address_] = this;
    outgoing_->sender = this;
    transport.wires_.push_back(outgoing_);
  }

  ~SimulatedConnection() override {
    transport_.offers_.erase(address_);
    outgoing_->sender = nullptr;
    outgoing_->unread.clear();
    if (incoming_) incoming_->receiver = nullptr;
  }

  std::string address() const override { return address_; }

  void confirm(const std::string& answer) override {
    if (!transport_.offers_.contains(answer)) throw Unavailable("the other end is gone");
    incoming_ = transport_.offers_[answer]->outgoing_;
    incoming_->receiver = this;
  }

  bool write(const Write& write) override {
    if (failed() || unfinished() >= 3) return false;
    std::vector<Piece> pieces;
    for (const Range& range : write.ranges) {
      for (uint64_t at = range.offset, end = at + range.bytes; at < end; at += kPieceBytes) {
        pieces.push_back({id_of(write.source->key()), write.source_base + at, id_of(write.target_key),
                          write.target_base + at, std::vector<std::byte>(std::min(kPieceBytes, end - at))});
      }
    }
    std::ranges::shuffle(pieces, transport_.random_);
    pieces.push_back({.bytes = {write.header.begin(), write.header.end()}, .is_header = true});
    std::ranges::move(pieces, std::back_inserter(outgoing_->unread));
    start_write();
    return true;
  }

  bool poll(Receiver& receiver) override {
    if (failed() || incoming_->headers.empty()) return false;
    receiver.on_header(incoming_->headers.front());
    incoming_->headers.pop_front();
    return true;
  }

  int wake_fd() const override { return -1; }
  using Connection::finish_write;

 private:
  SimulatedTransport& transport_;
  const std::string address_;
  const std::shared_ptr<Wire> outgoing_ = std::make_shared<Wire>();
  std::shared_ptr<Wire> incoming_;
};

SimulatedTransport::SimulatedTransport(Random& random) : random_(random) {}
SimulatedTransport::~SimulatedTransport() = default;

std::unique_ptr<Region> SimulatedTransport::add_host_region(int fd, uint64_t bytes, Region::Use use,
                                                            RailMask /*near*/) {
  const auto mapping =
      std::make_shared<Mapping>(fd, 0, bytes, use == Region::Use::kTarget ? Access::kWrite : Access::kRead);
  regions_[next_id_] = mapping;
  return std::make_unique<SimulatedRegion>(next_id_++, mapping);
}

std::unique_ptr<Connection> SimulatedTransport::offer(RailMask /*rails*/) {
  return std::make_unique<SimulatedConnection>(*this);
}

std::unique_ptr<Connection> SimulatedTransport::answer(const std::string& offer) {
  std::unique_ptr<Connection> connection = this->offer(kAllRails);
  connection->confirm(offer);
  return connection;
}

bool SimulatedTransport::step() {
  std::erase_if(wires_, [](const auto& wire) { return wire->sender == nullptr && wire->receiver == nullptr; });
  const size_t first = random_();
  for (size_t i = 0; i < wires_.size(); ++i) {
    if (move_piece(*wires_[(first % wires_.size() + i) % wires_.size()])) return true;
  }
  return false;
}

bool SimulatedTransport::move_piece(Wire& wire) {
  const bool can_land = !wire.on_the_way.empty() && wire.receiver != nullptr && (!wire.stuck || random_() % 512 == 0);
  if (!wire.unread.empty() && !wire.stuck && !wire.stalled && (!can_land || random_() % 2 == 0)) {
    Piece& piece = wire.on_the_way.emplace_back(std::move(wire.unread.front()));
    wire.unread.pop_front();
    if (piece.is_header) {
      wire.sender->finish_write();
    } else if (const auto source = regions_[piece.source].lock()) {
      std::memcpy(piece.bytes.data(), source->data() + piece.source_offset, piece.bytes.size());
    } else if (!wire.sender->failed()) {
      throw std::logic_error("a region was freed under a write from it");
    }
    return true;
  }
  if (!can_land) return false;
  Piece piece = std::move(wire.on_the_way.front());
  wire.on_the_way.pop_front();
  if (piece.is_header) {
    wire.headers.push_back(std::move(piece.bytes));
  } else if (const auto target = regions_[piece.target].lock()) {
    std::memcpy(target->data() + piece.target_offset, piece.bytes.data(), piece.bytes.size());
  } else {
    wire.receiver->fail("a write to a region that is gone");
  }
  return true;
}

void SimulatedTransport::stall_a_connection() {
  if (!wires_.empty()) wires_[random_() % wires_.size()]->stalled = true;
}

void SimulatedTransport::break_a_connection() {
  if (wires_.empty()) return;
  // One that has bytes on the way does the most harm.
  const auto busy =
      std::ranges::find_if(wires_, [](const auto& one) { return !one->stuck && !one->on_the_way.empty(); });
  Wire& wire = busy != wires_.end() ? **busy : *wires_[random_() % wires_.size()];
  wire.stuck = true;
  if (wire.sender != nullptr) wire.sender->fail("broken by the simulation");
}

}  // namespace afdlink::test
