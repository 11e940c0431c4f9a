// A rank's background thread: it holds the connection to the server, attaches again after a server restart, and turns
// what the server says into Views.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "afdlink/client/view.h"
#include "afdlink/proto/channel.h"

namespace afdlink {

// The descriptors of the rank's own memory.
struct OwnDescriptors {
  Fd control;
  Fd outbox;
  Fd eventfd;
};

class Attachment {
 public:
  enum class State : uint8_t { kAttaching, kAttached, kEnded };

  // Throws Unavailable if no server listens on `socket`. `own_bell` wakes this rank's waiting threads.
  Attachment(std::string socket, Claim claim, const OwnDescriptors& descriptors, Bell own_bell);
  ~Attachment();

  void close();

  State state() const { return state_.load(); }
  // Throws why the attachment ended, if it has.
  void check() const;

  uint64_t view_version() const { return view_version_.load(); }
  std::shared_ptr<const View> view() const;

 private:
  void run();
  void connect();
  void handle(Message& message, std::vector<Fd>& descriptors);
  void on_peer(const Peer& peer, std::vector<Fd>& descriptors);
  void on_attached(std::vector<Fd>& descriptors);
  void on_disconnect(const std::string& reason);
  void change_view(const std::function<void(View&)>& change);
  void end(ErrorCode code, const std::string& reason);

  const std::string socket_;
  Claim claim_;
  const OwnDescriptors& descriptors_;
  const Bell own_bell_;

  mutable std::mutex mutex_;  // For the two members below. Callers take it only when an atomic says that they changed.
  std::shared_ptr<const View> view_;
  Refusal ending_;
  std::atomic<uint64_t> view_version_ = 0;
  std::atomic<State> state_ = State::kAttaching;

  // A forked child shares these descriptors with its parent and has no such thread, so it leaves all of this alone.
  struct Background {
    const pid_t pid = ::getpid();
    EventLoop loop;
    std::optional<Channel> channel;
    std::optional<Ticker> reconnect;
    std::once_flag closed;
    std::thread thread;
  };
  std::unique_ptr<Background> background_ = std::make_unique<Background>();
};

}  // namespace afdlink
