// Child processes, and the signals that end the command which started them.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "afdlink/base/clock.h"
#include "afdlink/base/fd.h"

namespace afdlink {

// A child ends with this object, and with the thread that started it. It is in a process group of its own, so that
// Ctrl-C reaches only the parent, which then ends its children in order.
class ChildProcess {
 public:
  // Runs `body` in a fork, so the caller must have no other thread. If it throws, the child prints why and exits
  // with 1.
  explicit ChildProcess(const std::function<void()>& body);
  // Runs a program, with its standard output on `stdout_fd`.
  ChildProcess(const std::vector<std::string>& command, int stdout_fd);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { end(SIGTERM); }

  pid_t pid() const { return pid_; }
  // Waits at most `timeout`. Death by a signal is 128 plus its number.
  std::optional<int> exit_status(Nanos timeout = 0s);
  // Sends the signal, and SIGKILL if that does not do it. Returns the exit status.
  int end(int signal);

 private:
  bool fork_child();

  pid_t pid_ = -1;
  Fd pidfd_;
  std::optional<int> status_;
};

// Holds back SIGINT, SIGTERM, SIGHUP and SIGPIPE for the rest of the process's life, and reports them when asked.
class Interruption {
 public:
  Interruption();
  bool wait(Nanos timeout) const;

 private:
  Fd signals_;
};

}  // namespace afdlink
