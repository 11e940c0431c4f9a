// Stream sockets. All of them are non-blocking and close-on-exec.
#pragma once

#include <optional>
#include <string>

#include "afdlink/base/clock.h"
#include "afdlink/base/fd.h"

namespace afdlink {

inline constexpr const char* kLoopback = "127.0.0.1";

// Throws InvalidArgument unless `address` is HOST:PORT with a host on loopback. Nothing authenticates a peer, so no
// other address is listened on or dialled.
void check_tcp_address(const std::string& address);

Fd listen_tcp(const std::string& address);  // Port 0 takes any free port.
std::string local_address(const Fd& socket);
// Does not wait for the connection: a failure may show only in the first read or write.
Fd dial_tcp(const std::string& address, const std::string& from_host = kLoopback);

// Replaces a socket file that nobody listens on, and refuses one that somebody does. Its user and group may connect.
Fd listen_unix(const std::string& path);
Fd dial_unix(const std::string& path);

// An empty Fd if no connection waits.
Fd accept_connection(const Fd& listener);

// The user at the other end of a Unix or a loopback TCP socket. Empty if that end has gone.
std::optional<uid_t> peer_user(const Fd& socket);
// A pidfd for the other end of a Unix socket. Empty if that is in a process namespace which this one cannot see.
Fd open_peer_process(const Fd& socket);

// Blocks until one of the poll(2) `events` occurs on `fd`, and returns false if `timeout` passes first.
bool await_fd(int fd, short events, Nanos timeout);

}  // namespace afdlink
