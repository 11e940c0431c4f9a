#include "afdlink/base/event_loop.h"

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/signal_set.hpp>
#include <asio/steady_timer.hpp>
#include <csignal>
#include <optional>

namespace afdlink {

struct EventLoop::State {
  asio::io_context context;
  std::optional<asio::signal_set> signals;
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {}
EventLoop::~EventLoop() = default;

void EventLoop::run() {
  const auto keep_running = asio::make_work_guard(state_->context);
  state_->context.run();
}

void EventLoop::stop() { state_->context.stop(); }

void EventLoop::stop_on_termination_signals() {
  state_->signals.emplace(state_->context, SIGINT, SIGTERM).async_wait([this](auto, int) { stop(); });
}

struct Watch::State : std::enable_shared_from_this<State> {
  State(asio::io_context& context, int fd) : descriptor(context, fd) {}

  void wait(asio::posix::descriptor_base::wait_type type, Callback callback) {
    descriptor.async_wait(type, [alive = weak_from_this(), callback = std::move(callback)](auto) {
      if (!alive.expired()) callback();
    });
  }

  asio::posix::stream_descriptor descriptor;
};

Watch::Watch(EventLoop& loop, int fd) : state_(std::make_shared<State>(loop.state_->context, fd)) {}
Watch::~Watch() { state_->descriptor.release(); }

void Watch::when_readable(Callback callback) {
  state_->wait(asio::posix::descriptor_base::wait_read, std::move(callback));
}

void Watch::when_writable(Callback callback) {
  state_->wait(asio::posix::descriptor_base::wait_write, std::move(callback));
}

struct Ticker::State : std::enable_shared_from_this<State> {
  State(asio::io_context& context, Nanos every, Callback call)
      : timer(context), period(every), callback(std::move(call)) {}

  void schedule() {
    timer.expires_after(period);
    timer.async_wait([alive = weak_from_this()](auto) {
      if (const auto self = alive.lock()) {
        self->schedule();
        self->callback();
      }
    });
  }

  asio::steady_timer timer;
  Nanos period;
  Callback callback;
};

Ticker::Ticker(EventLoop& loop, Nanos period, Callback callback)
    : state_(std::make_shared<State>(loop.state_->context, period, std::move(callback))) {
  state_->schedule();
}

}  // namespace afdlink
