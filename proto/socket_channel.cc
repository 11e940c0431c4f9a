#include "afdlink/proto/socket_channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "afdlink/base/socket.h"
#include "afdlink/proto/block.h"

namespace afdlink {
namespace {

struct DescriptorBuffer {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxFrameDescriptors * sizeof(int))> bytes{};
};

constexpr size_t kMaxHandshakeBytes = 64 << 10;
constexpr const char* kOneSecret = "only one end has a secret; give both the same --secret-file";

void check_prefix(const FramePrefix& prefix) {
  constexpr uint32_t kTlsHandshake = 0x0316;
  if ((prefix.magic & 0xffff) == kTlsHandshake) throw Unavailable("{}", kOneSecret);
  if (prefix.magic != FramePrefix::kMagic) throw InvalidArgument("the peer does not speak afdlink's protocol");
  if (prefix.format_version != kFormatVersion) {
    throw Unavailable("the peer has format version {}, and this program has {}; run the same release on both",
                      prefix.format_version, kFormatVersion);
  }
  check_range("a frame's size", prefix.bytes, 0, kMaxFrameBytes);
}

}  // namespace

SocketChannel::SocketChannel(EventLoop& loop, Fd socket, std::unique_ptr<Cipher> cipher)
    : socket_(std::move(socket)), watch_(loop, socket_.get()), cipher_(std::move(cipher)) {
  if (cipher_) enqueue({cipher_->take_output()});
}

// Closing alone would not tell the peer if a forked child holds the socket too.
SocketChannel::~SocketChannel() { ::shutdown(socket_.get(), SHUT_RDWR); }

void SocketChannel::follow_peer_process(EventLoop& loop) {
  peer_process_ = open_peer_process(socket_);
  if (!peer_process_) return;
  exit_watch_.emplace(loop, peer_process_.get());
  await_exit();
}

void SocketChannel::await_exit() {
  exit_watch_->when_readable(
      [this] { await_fd(peer_process_.get(), POLLIN, 0s) ? hang_up("its process exited") : await_exit(); });
}

void SocketChannel::authenticate(Callback on_success, OnClose on_failure) {
  on_authenticated_ = std::move(on_success);
  open({}, std::move(on_failure));
}

void SocketChannel::open(OnMessage on_message, OnClose on_close) {
  if (!on_close_) watch_.when_readable([this] { read(); });
  on_message_ = std::move(on_message);
  on_close_ = std::move(on_close);
}

std::optional<uid_t> SocketChannel::peer_user() const {
  if (!cipher_) return afdlink::peer_user(socket_);
  return cipher_->established() ? std::optional(::geteuid()) : std::nullopt;
}

void SocketChannel::hang_up(const std::string& reason) {
  if (closed_because_.empty()) closed_because_ = reason;
  ::shutdown(socket_.get(), SHUT_RDWR);
}

void SocketChannel::send(const Message& message, std::initializer_list<int> descriptors) {
  const std::string text = encode(message);
  const bool full =
      unsent_bytes_ + text.size() > kMaxUnsentBytes || unsent_descriptors_ + descriptors.size() > kMaxUnsentDescriptors;
  if (refusals_ != nullptr && (full ? closed_because_.empty() : std::holds_alternative<Refusal>(message))) ++*refusals_;
  if (full) return hang_up("it does not read what it is sent");
  const FramePrefix prefix{.format_version = kFormatVersion,
                           .bytes = static_cast<uint32_t>(text.size()),
                           .descriptors = static_cast<uint32_t>(descriptors.size())};
  Frame frame{std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix) + text};
  try {
    for (const int fd : descriptors) frame.descriptors.push_back(Fd::duplicate(fd));
  } catch (const Unavailable& error) {
    return hang_up(error.what());
  }
  if (cipher_) {
    cipher_->encrypt(frame.bytes);
    frame.bytes = cipher_->take_output();
  }
  enqueue(std::move(frame));
}

void SocketChannel::enqueue(Frame frame) {
  if (frame.bytes.empty()) return;
  unsent_bytes_ += frame.bytes.size();
  unsent_descriptors_ += frame.descriptors.size();
  unsent_.push_back(std::move(frame));
  if (unsent_.size() == 1) flush();
}

void SocketChannel::flush() {
  while (!unsent_.empty()) {
    Frame& frame = unsent_.front();
    iovec data{frame.bytes.data(), frame.bytes.size()};
    msghdr header{.msg_iov = &data, .msg_iovlen = 1};
    DescriptorBuffer buffer;
    if (const size_t count = frame.descriptors.size(); count != 0) {
      header.msg_control = buffer.bytes.data();
      header.msg_controllen = CMSG_SPACE(count * sizeof(int));
      cmsghdr* rights = CMSG_FIRSTHDR(&header);
      *rights = {.cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      std::ranges::transform(frame.descriptors, reinterpret_cast<int*>(CMSG_DATA(rights)), &Fd::get);
    }
    const ssize_t sent = ::sendmsg(socket_.get(), &header, MSG_NOSIGNAL);
    if (sent < 0 && errno == EAGAIN) return watch_.when_writable([this] { flush(); });
    if (sent < 0) return hang_up(errno_text());
    unsent_descriptors_ -= frame.descriptors.size();
    frame.descriptors.clear();
    frame.bytes.erase(0, sent);
    unsent_bytes_ -= sent;
    if (frame.bytes.empty()) unsent_.pop_front();
  }
}

void SocketChannel::read() {
  const std::weak_ptr alive = alive_;
  try {
    const bool open = receive();
    if (on_authenticated_ && cipher_->established()) {
      std::exchange(on_authenticated_, {})();
      if (alive.expired()) return;
    }
    while (deliver_one()) {
      if (alive.expired()) return;
    }
    check_range("the number of descriptors sent ahead", std::ssize(received_descriptors_), 0, kMaxFrameDescriptors);
    if (open) return watch_.when_readable([this] { read(); });
  } catch (const Error& error) {
    if (alive.expired()) throw;
    send(Refusal{error.code(), error.what()});  // Or TLS's alert, if that is what failed.
    closed_because_ = error.what();
  }
  // Copies, since the handler may destroy the originals.
  const std::string reason = closed_because_.empty() ? "the connection was closed" : closed_because_;
  const OnClose on_close = on_close_;
  on_close(reason);
}

bool SocketChannel::receive() {
  std::array<char, 16 << 10> bytes;
  iovec data{bytes.data(), bytes.size()};
  DescriptorBuffer buffer;
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = buffer.bytes.data(), .msg_controllen = buffer.bytes.size()};
  const ssize_t count = ::recvmsg(socket_.get(), &header, MSG_CMSG_CLOEXEC);
  if (count < 0 && errno == EAGAIN) return true;
  if (count < 0) closed_because_ = errno_text();
  if (count <= 0) return false;

  if (cipher_) {
    decrypt({bytes.data(), static_cast<size_t>(count)});
    return true;
  }
  received_.append(bytes.data(), count);
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t offset = 0; CMSG_LEN(offset) < rights->cmsg_len; offset += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + offset, sizeof fd);
      received_descriptors_.emplace_back(fd);
    }
  }
  if ((header.msg_flags & MSG_CTRUNC) != 0) throw Unavailable("descriptors were dropped; raise `ulimit -n`");
  return true;
}

void SocketChannel::decrypt(std::string_view wire) {
  if (!cipher_->established()) {
    if (unauthenticated_bytes_ == 0 && wire[0] == static_cast<char>(FramePrefix::kMagic & 0xff)) {
      cipher_.reset();  // So that the peer can read the refusal.
      throw Unavailable("{}", kOneSecret);
    }
    unauthenticated_bytes_ += wire.size();
    check_range("the size of a handshake", unauthenticated_bytes_, 0, kMaxHandshakeBytes);
  }
  cipher_->decrypt(wire, received_);
  enqueue({cipher_->take_output()});
}

bool SocketChannel::deliver_one() {
  FramePrefix prefix;
  if (received_.size() < sizeof prefix) return false;
  std::memcpy(&prefix, received_.data(), sizeof prefix);
  check_prefix(prefix);
  if (received_.size() < sizeof prefix + prefix.bytes) return false;

  const Message message = decode(std::string_view(received_).substr(sizeof prefix, prefix.bytes));
  received_.erase(0, sizeof prefix + prefix.bytes);
  check_range("a frame's number of descriptors", prefix.descriptors, 0, std::ssize(received_descriptors_));
  std::vector<Fd> descriptors;
  for (uint32_t i = 0; i < prefix.descriptors; ++i) {
    descriptors.push_back(std::move(received_descriptors_.front()));
    received_descriptors_.pop_front();
  }
  const OnMessage on_message = on_message_;
  on_message(message, descriptors);
  return true;
}

}  // namespace afdlink
