// The socket of the inline API. Each connection gets a process of its own; see inline_rank.cc.
#pragma once

#include <map>
#include <string>

#include "afdlink/base/event_loop.h"
#include "afdlink/base/fd.h"

namespace afdlink::cli {

class InlineListener {
 public:
  static constexpr int kMaxRanks = 512;
  static constexpr int kMaxRanksPerUser = 128;

  // Listens beside the server's own socket.
  InlineListener(EventLoop& loop, std::string server_socket);
  InlineListener(const InlineListener&) = delete;
  InlineListener& operator=(const InlineListener&) = delete;
  ~InlineListener() { ::unlink(path().c_str()); }

 private:
  std::string path() const { return server_socket_ + ".inline"; }
  void accept();
  void start(const Fd& connection);
  void reap();

  const std::string server_socket_;
  const Fd listener_;
  Watch watch_;
  Ticker ticker_;
  bool paused_ = true;
  std::map<pid_t, uid_t> children_;
};

}  // namespace afdlink::cli
