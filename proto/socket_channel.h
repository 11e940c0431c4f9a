#pragma once

#include <deque>

#include "afdlink/proto/socket_network.h"

namespace afdlink {

class SocketChannel final : public Channel {
 public:
  SocketChannel(EventLoop& loop, Fd socket, std::unique_ptr<Cipher> cipher = nullptr);
  ~SocketChannel() override;

  // Also closes when the peer's process exits, since children that it has forked keep its socket open.
  void follow_peer_process(EventLoop& loop);

  // `count` grows with each refusal that this sends, and if it hangs up on a peer that does not read.
  void count_refusals(uint64_t& count) { refusals_ = &count; }

  // For an accepted channel with a cipher, ahead of `open`, which `on_success` should call.
  void authenticate(Callback on_success, OnClose on_failure);

  void open(OnMessage on_message, OnClose on_close) override;
  void send(const Message& message, std::initializer_list<int> descriptors = {}) override;
  std::optional<uid_t> peer_user() const override;
  std::vector<int> peer_cpus() const override { return afdlink::peer_cpus(socket_); }

 private:
  struct Frame {
    std::string bytes;
    std::vector<Fd> descriptors;
  };

  void await_exit();
  void read();
  bool receive();
  void decrypt(std::string_view wire);
  bool deliver_one();
  void enqueue(Frame frame);
  void flush();
  // `read` then delivers what the peer said last, and reports the end.
  void hang_up(const std::string& reason);

  Fd socket_;
  Watch watch_;
  std::unique_ptr<Cipher> cipher_;
  size_t unauthenticated_bytes_ = 0;  // That have been received.
  Callback on_authenticated_;
  uint64_t* refusals_ = nullptr;
  Fd peer_process_;
  std::optional<Watch> exit_watch_;
  OnMessage on_message_;
  OnClose on_close_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  std::string received_;
  std::deque<Fd> received_descriptors_;
  std::deque<Frame> unsent_;
  size_t unsent_bytes_ = 0;
  size_t unsent_descriptors_ = 0;
  std::string closed_because_;
};

}  // namespace afdlink
