// What a daemon tells systemd. Without a service manager, none of it does anything.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "afdlink/base/event_loop.h"

namespace afdlink::cli {

// The journal takes a line's priority from a prefix such as "<3>".
bool stderr_is_journal();

// Says that the daemon is ready, and feeds the watchdog from the control thread, so that it starves if that hangs.
class Service {
 public:
  // `trouble` says what else has hung since it was last called, or nothing.
  Service(EventLoop& loop, const std::string& address, std::function<std::string()> trouble = {});
  ~Service();

 private:
  std::optional<Ticker> watchdog_;
};

}  // namespace afdlink::cli
