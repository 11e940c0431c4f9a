// The control threads' event loop. It is Asio underneath, which only event_loop.cc has to compile.
#pragma once

#include <functional>
#include <memory>

#include "afdlink/base/clock.h"

namespace afdlink {

using Callback = std::function<void()>;

class EventLoop {
 public:
  EventLoop();
  ~EventLoop();

  // Runs callbacks until `stop`. An exception from one of them ends it too.
  void run();
  void stop();  // From any thread.
  void stop_on_termination_signals();

 private:
  friend class Watch;
  friend class Ticker;
  struct State;
  std::unique_ptr<State> state_;
};

// Reports readiness of a descriptor that it does not own, once per request, and never after it is destroyed.
class Watch {
 public:
  Watch(EventLoop& loop, int fd);
  ~Watch();

  // Either may be called early: an event that was queued for a destroyed Watch goes to the next one that is made.
  void when_readable(Callback callback);
  void when_writable(Callback callback);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Calls back periodically until it is destroyed.
class Ticker {
 public:
  Ticker(EventLoop& loop, Nanos period, Callback callback);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace afdlink
