#include "afdlink/daemon/cli/process.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstdio>

#include "afdlink/base/socket.h"

namespace afdlink {

bool ChildProcess::fork_child() {
  const pid_t parent = ::getpid();
  (void)std::fflush(nullptr);
  pid_ = checked(::fork(), "start a process");
  if (pid_ != 0) {
    pidfd_ = Fd(static_cast<int>(checked(::syscall(SYS_pidfd_open, pid_, 0), "watch a child process")));
    return false;
  }
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (::getppid() != parent) ::_exit(1);
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  return true;
}

ChildProcess::ChildProcess(const std::function<void()>& body) {
  if (!fork_child()) return;
  int status = 0;
  try {
    body();
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "afdlink: %s\n", error.what());
    status = 1;
  }
  (void)std::fflush(nullptr);
  ::_exit(status);
}

ChildProcess::ChildProcess(const std::vector<std::string>& command, int stdout_fd) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& argument : command) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);
  if (!fork_child()) return;
  ::dup2(stdout_fd, STDOUT_FILENO);
  ::execv(arguments[0], arguments.data());
  ::_exit(127);
}

std::optional<int> ChildProcess::exit_status(Nanos timeout) {
  if (int status = 0; !status_ && await_fd(pidfd_.get(), POLLIN, timeout) && ::waitpid(pid_, &status, 0) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return status_;
}

int ChildProcess::end(int signal) {
  for (const int next : {signal, SIGKILL}) {
    if (status_) break;
    ::kill(pid_, next);
    exit_status(10s);
  }
  return status_.value_or(128 + SIGKILL);
}

Interruption::Interruption() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) ::sigaddset(&signals, signal);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signals_ = Fd(checked(::signalfd(-1, &signals, SFD_CLOEXEC), "watch signals"));
}

bool Interruption::wait(Nanos timeout) const { return await_fd(signals_.get(), POLLIN, timeout); }

}  // namespace afdlink
