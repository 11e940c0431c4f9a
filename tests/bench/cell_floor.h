// A cell's floor: its steps with no arithmetic, no routing and no protocol, over as much memory, on the same two cores.
//
// A step copies as many bytes as it both reads and writes with memcpy, touches each further line that it reads, and
// sets each further byte that it writes. Between nodes the blocks cross a busy-polled TCP socket. For the socket
// interface, the tensors also cross a Unix socket, whose two ends one thread drives, so that it never switches.
#pragma once

#include <atomic>

#include "cell.h"

namespace afdlink::bench {

class Floor {
 public:
  explicit Floor(const Cell& cell) : cell_(cell) {}

  void run() {
    if (!apart_) make_blocks();
    time_sides(
        cell_, [&](const auto& senders, const auto& repeat) { attention(senders, repeat); },
        [&](const auto& servers, const auto& repeat) { ffn(servers, repeat); });
  }

 private:
  // The writing half of a step.
  class Target {
   public:
    explicit Target(Bytes bytes) : rest_(bytes) {}
    ~Target() { std::ranges::fill(rest_, std::byte{1}); }

    void take(Bytes source) {
      const size_t common = std::min(source.size(), rest_.size());
      std::copy_n(source.begin(), common, rest_.begin());
      touch(source.data() + common, source.size() - common);
      rest_ = rest_.subspan(common);
    }

   private:
    Bytes rest_;
  };

  void attention(const std::vector<Sender>& senders, const auto& repeat) {
    start_side();
    const Bytes stand_in = keep(buffer(cell_.over_socket ? cell_.reply_bytes : 0));
    repeat([&] {
      for (int rank = 0; rank < senders_; ++rank) {
        senders[rank].write();
        if (cell_.over_socket && !cell_.routed) {
          relay(senders[rank].given, requests_[rank]);
        } else {
          Target(requests_[rank]).take(cell_.over_socket ? relay(senders[rank].given, stand_in) : senders[rank].given);
        }
        if (apart_) link_[0].write(requests_[rank].data(), requests_[rank].size());
      }
      hand_over(1);
      await(0, replies_);
      for (int rank = 0; rank < senders_; ++rank) collect(senders[rank], rank, stand_in);
    });
  }

  void collect(const Sender& sender, int rank, Bytes stand_in) const {
    const Bytes result(sender.result.data(), sender.result.size());
    if (cell_.routed) {
      Target sum(cell_.over_socket ? stand_in : result);
      for (int ffn = 0; ffn < cell_.group.ffn_ranks; ++ffn) sum.take(reply(ffn, rank));
    }
    if (cell_.routed && cell_.over_socket) relay(stand_in, result);
    for (int ffn = 0; !cell_.routed && ffn < cell_.group.ffn_ranks; ++ffn) {
      const Bytes own = reply(ffn, rank);
      cell_.over_socket ? void(relay(own, result.subspan(ffn * own.size()))) : touch(own.data(), own.size());
    }
    if (cell_.routed || cell_.over_socket) sender.read();
  }

  void ffn(const std::vector<Server>& servers, const auto& repeat) {
    start_side();
    std::vector<std::array<Bytes, 3>> own;  // The gathered rows, the frontend's copy, and the stand-in's outputs.
    for (const Server& server : servers) {
      const uint64_t rows = cell_.routed ? server.used_rows * cell_.wire_row_bytes : senders_ * cell_.request_bytes;
      own.push_back({keep(buffer(rows)), keep(buffer(cell_.over_socket ? rows : 0)),
                     keep(buffer(cell_.over_socket ? server.outputs.size() : 0))});
    }
    repeat([&] {
      await(1, requests_);
      for (int rank = 0; rank < std::ssize(servers); ++rank) {
        cell_.routed ? serve_routed(servers[rank], rank, own[rank]) : serve_dense(servers[rank], rank, own[rank][1]);
        for (int sender = 0; apart_ && sender < senders_; ++sender)
          link_[1].write(reply(rank, sender).data(), reply(rank, sender).size());
      }
      hand_over(0);
    });
  }

  void serve_routed(const Server& server, int rank, const std::array<Bytes, 3>& own) const {
    const auto& [gathered, frontend, stand_in] = own;
    {
      Target rows(gathered);
      for (int sender = 0; sender < senders_; ++sender)
        rows.take(requests_[sender].first(reply(rank, sender).size() / cell_.layout.plain_row_bytes() *
                                          cell_.wire_row_bytes));
    }
    if (cell_.over_socket) relay(gathered, frontend), relay(server.slabs[0], stand_in);
    // An FFN rank's replies lie one after the other.
    const Bytes last = reply(rank, senders_ - 1);
    Target sums({reply(rank, 0).data(), last.data() + last.size()});
    for (const Bytes slab : server.slabs) sums.take(cell_.over_socket ? stand_in : slab);
  }

  void serve_dense(const Server& server, int rank, Bytes frontend) const {
    for (int sender = 0; sender < senders_; ++sender) {
      const Bytes request = requests_[sender];
      const Bytes seen = cell_.over_socket ? relay(request, frontend.subspan(sender * request.size())) : request;
      touch(seen.data(), seen.size());
    }
    server.write();
    for (int sender = 0; sender < senders_; ++sender)
      cell_.over_socket ? void(relay(server.slabs[0], reply(rank, sender)))
                        : Target(reply(rank, sender)).take(server.slabs[0]);
  }

  // ---- Memory and sockets

  Bytes keep(Mapping memory) { return {memory_.emplace_back(std::move(memory)).data(), memory_.back().size()}; }
  Bytes reply(int ffn, int sender) const { return replies_[ffn * senders_ + sender]; }

  void make_blocks() {
    const uint64_t request = cell_.routed ? cell_.tokens * cell_.wire_row_bytes : cell_.request_bytes;
    for (int sender = 0; sender < senders_; ++sender) requests_.push_back(keep(shared_buffer(request)).first(request));
    for (int ffn = 0; ffn < cell_.group.ffn_ranks; ++ffn) {
      std::byte* next = keep(shared_buffer(senders_ * cell_.reply_bytes)).data();
      for (int sender = 0; sender < senders_; ++sender) {
        const uint64_t bytes =
            cell_.routed ? cell_.layout.reply_bytes(cell_.load(sender, ffn).back()) : cell_.reply_bytes;
        replies_.emplace_back(std::exchange(next, next + bytes), bytes);
      }
    }
  }

  void start_side() {
    if (apart_) make_blocks();
    std::array<int, 2> ends{};
    checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), "make a socket pair");
    inline_ = {Stream(Fd(ends[0])), Stream(Fd(ends[1]))};
  }

  Bytes relay(Bytes from, Bytes to) const {
    for (uint64_t sent = 0, received = 0; received < from.size();) {
      if (sent < from.size()) sent += inline_[0].write_some(&from[sent], from.size() - sent);
      received += inline_[1].read_some(&to[received], from.size() - received);
    }
    return to.first(from.size());
  }

  std::atomic<int>& turn() const { return *reinterpret_cast<std::atomic<int>*>(turn_.data()); }
  void hand_over(int side) const {
    if (!apart_) turn().store(side, std::memory_order_release);
  }
  void await(int side, const std::vector<Bytes>& blocks) const {
    while (!apart_ && turn().load(std::memory_order_acquire) != side) {
    }
    for (size_t i = 0; apart_ && i < blocks.size(); ++i) link_[side].read(blocks[i].data(), blocks[i].size());
  }

  const Cell& cell_;
  const int senders_ = cell_.group.attention_ranks;
  const bool apart_ = cell_.field("transport") != "shm";
  const std::array<Stream, 2> link_ = tcp_pair();
  const Mapping turn_ = shared_buffer(sizeof(int));
  std::array<Stream, 2> inline_;
  std::vector<Mapping> memory_;
  std::vector<Bytes> requests_;
  std::vector<Bytes> replies_;  // By FFN rank, and then by sender.
};

}  // namespace afdlink::bench
