#include "afdlink/transport/tcp/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "afdlink/base/bits.h"

namespace afdlink {

void TcpConnection::Pieces::add(void* data, size_t bytes) {
  if (bytes != 0) pieces_[end_++] = {data, bytes};
}

void TcpConnection::Pieces::consume(size_t bytes) {
  for (; bytes != 0 && bytes >= pieces_[first_].iov_len; ++first_) bytes -= pieces_[first_].iov_len;
  if (bytes == 0) return;
  iovec& piece = pieces_[first_];
  piece = {static_cast<std::byte*>(piece.iov_base) + bytes, piece.iov_len - bytes};
}

bool TcpConnection::write(const Write& write) {
  if (failed() || unfinished() == kQueueDepth) return false;
  Outgoing& outgoing = queue_[(front_ + unfinished()) % kQueueDepth];
  const Preamble preamble{write.target, write.target_base, static_cast<uint32_t>(write.ranges.size()),
                          static_cast<uint32_t>(write.header.size())};
  std::byte* end = outgoing.envelope.data();
  for (const auto part : {bytes_of(preamble), std::as_bytes(write.ranges), write.header}) {
    end = std::copy(part.begin(), part.end(), end);
  }
  outgoing.pieces.clear();
  outgoing.pieces.add(outgoing.envelope.data(), preamble.envelope_bytes());
  for (const Range& range : write.ranges) {
    std::byte* data =
        static_cast<const TcpRegion*>(write.source)->locate(Region::Use::kSource, write.source_base, range);
    if (data == nullptr) {
      fail("a write lies outside its source");
      return false;
    }
    outgoing.pieces.add(data, range.bytes);
  }
  start_write();
  if (unfinished() == 1) send_queued();
  return true;
}

bool TcpConnection::poll(Receiver& receiver) {
  if (failed()) return false;
  const bool sent = send_queued();
  if (!receive()) return sent;
  deliver_staged(receiver);
  return true;
}

bool TcpConnection::moved(ssize_t result) {
  if (result == 0) fail("the peer closed the data connection");
  if (result < 0 && errno != EAGAIN && errno != EINTR) fail(errno_text());
  return result > 0;
}

bool TcpConnection::send_queued() {
  bool progress = false;
  while (unfinished() != 0) {
    Pieces& pieces = queue_[front_].pieces;
    const msghdr message{.msg_iov = pieces.left().data(), .msg_iovlen = pieces.left().size()};
    const ssize_t bytes = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (!moved(bytes)) break;
    progress = true;
    pieces.consume(bytes);
    if (!pieces.empty()) break;
    finish_write();
    if (unfinished() != 0) front_ = (front_ + 1) % kQueueDepth;
  }
  return progress;
}

bool TcpConnection::receive() {
  if (incoming_open_) {
    msghdr message{.msg_iov = incoming_.left().data(), .msg_iovlen = incoming_.left().size()};
    const ssize_t bytes = ::recvmsg(socket_.get(), &message, 0);
    if (!moved(bytes)) return false;
    incoming_.consume(bytes);
    return true;
  }
  const size_t kept = staged_.size();  // Part of an envelope.
  if (kept != 0) std::memmove(staging_.data(), staged_.data(), kept);
  const ssize_t bytes = ::recv(socket_.get(), staging_.data() + kept, staging_.size() - kept, 0);
  const bool received = moved(bytes);
  staged_ = std::span(staging_).first(kept + (received ? bytes : 0));
  return received;
}

void TcpConnection::deliver_staged(Receiver& receiver) {
  while (incoming_open_ || open_incoming(receiver)) {
    while (!incoming_.empty()) {
      if (staged_.empty()) return;
      const iovec piece = incoming_.left().front();
      const size_t bytes = std::min(piece.iov_len, staged_.size());
      std::memcpy(piece.iov_base, staged_.data(), bytes);
      staged_ = staged_.subspan(bytes);
      incoming_.consume(bytes);
    }
    incoming_open_ = false;
    receiver.on_header(std::span(incoming_header_).first(incoming_header_bytes_));
  }
}

bool TcpConnection::open_incoming(Receiver& receiver) {
  Preamble preamble{};
  if (staged_.size() < sizeof preamble) return false;
  std::memcpy(&preamble, staged_.data(), sizeof preamble);
  if (preamble.ranges > kMaxRanges || preamble.header_bytes > kMaxHeaderBytes) {
    fail("the peer sent a malformed write");
    return false;
  }
  if (staged_.size() < preamble.envelope_bytes()) return false;

  const std::byte* next = staged_.data() + sizeof preamble;
  const auto* target = preamble.ranges == 0 ? nullptr : static_cast<const TcpRegion*>(receiver.target(preamble.target));
  incoming_.clear();
  for (uint32_t i = 0; i < preamble.ranges; ++i, next += sizeof(Range)) {
    Range range;
    std::memcpy(&range, next, sizeof range);
    std::byte* data = target == nullptr ? nullptr : target->locate(Region::Use::kTarget, preamble.target_base, range);
    if (data == nullptr) {
      fail("the peer wrote outside its target");
      return false;
    }
    incoming_.add(data, range.bytes);
  }
  std::copy_n(next, preamble.header_bytes, incoming_header_.data());
  incoming_header_bytes_ = preamble.header_bytes;
  staged_ = staged_.subspan(preamble.envelope_bytes());
  incoming_open_ = true;
  return true;
}

}  // namespace afdlink
