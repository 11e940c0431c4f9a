#include "afdlink/daemon/cli/inline_listener.h"

#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>

#include "afdlink/base/socket.h"
#include "afdlink/daemon/cli/inline_frames.h"
#include "afdlink/proto/network.h"

namespace afdlink::cli {

InlineListener::InlineListener(EventLoop& loop, std::string server_socket)
    : server_socket_(std::move(server_socket)),
      listener_(listen_unix(path())),
      watch_(loop, listener_.get()),
      ticker_(loop, kTick, [this] { reap(); }) {
  reap();
}

// One connection per tick, so that a flood of them cannot keep the control thread from its other work.
void InlineListener::accept() {
  paused_ = true;
  Fd connection;
  try {
    connection = accept_connection(listener_);
    if (connection) start(connection);
  } catch (const Error& error) {
    if (connection) InlineFrames::refuse_connection(connection.get(), error);
  }
}

void InlineListener::start(const Fd& connection) {
  const std::optional<uid_t> user = peer_user(connection);
  if (!user) return;
  const auto own = std::ranges::count_if(children_, [&](const auto& child) { return child.second == *user; });
  if (std::ssize(children_) >= kMaxRanks || own >= kMaxRanksPerUser) {
    throw Unavailable("there are too many inline connections: the limit is {} in all and {} for each user", kMaxRanks,
                      kMaxRanksPerUser);
  }

  std::array<std::string, 4> words{"afdlink", "inline-rank", "--socket=" + server_socket_,
                                   fmt::format("--user={}", *user)};
  std::array<char*, words.size() + 1> arguments{};
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, connection.get(), STDIN_FILENO);
  ::posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  ::posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);  // So that Ctrl-C ends only the server.
  pid_t child = 0;
  const int error = ::posix_spawn(&child, "/proc/self/exe", &files, &attributes, arguments.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw Unavailable("cannot start a process for this connection: {}", errno_text(error));
  children_[child] = *user;
}

void InlineListener::reap() {
  for (pid_t child = 0; !children_.empty() && (child = ::waitpid(-1, nullptr, WNOHANG)) > 0;) children_.erase(child);
  if (std::exchange(paused_, false)) watch_.when_readable([this] { accept(); });
}

}  // namespace afdlink::cli
