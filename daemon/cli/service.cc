#include "afdlink/daemon/cli/service.h"

#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

namespace afdlink::cli {

bool stderr_is_journal() {
  // A child inherits the variable even if its standard error goes elsewhere.
  const char* stream = ::secure_getenv("JOURNAL_STREAM");
  struct stat status {};
  return stream != nullptr && ::fstat(STDERR_FILENO, &status) == 0 &&
         fmt::format("{}:{}", status.st_dev, status.st_ino) == stream;
}

Service::Service(EventLoop& loop, const std::string& address, std::function<std::string()> trouble) {
  ::sd_notifyf(0, "READY=1\nSTATUS=listening on %s", address.c_str());
  uint64_t limit_us = 0;
  if (::sd_watchdog_enabled(0, &limit_us) <= 0) return;
  // Four times, so that one check which finds a thread descheduled is forgiven.
  watchdog_.emplace(loop, std::chrono::microseconds(limit_us / 4), [address, trouble = std::move(trouble)] {
    if (const std::string hung = trouble ? trouble() : ""; hung.empty()) {
      ::sd_notifyf(0, "WATCHDOG=1\nSTATUS=listening on %s", address.c_str());
    } else {
      spdlog::error("{}; not feeding the watchdog", hung);
      ::sd_notifyf(0, "STATUS=%s", hung.c_str());
    }
  });
}

Service::~Service() { ::sd_notify(0, "STOPPING=1"); }

}  // namespace afdlink::cli
