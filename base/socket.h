// Stream sockets. All of them are non-blocking and close-on-exec.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "afdlink/base/address.h"
#include "afdlink/base/clock.h"
#include "afdlink/base/fd.h"

namespace afdlink {

Fd listen_tcp(const Address& address);  // Port 0 takes any free port.
// Does not wait for the connection: a failure may show only in the first read or write. The route decides which address
// it comes from, except on loopback, where `from` tells the nodes of one machine apart.
Fd dial_tcp(const Address& address, const std::optional<Address>& from = {});

// Replaces a socket file that nobody listens on, and refuses one that somebody does. Its user and group may connect.
Fd listen_unix(const std::string& path);
Fd dial_unix(const std::string& path);

// An empty Fd if no connection waits.
Fd accept_connection(const Fd& listener);

// The user at the other end of a Unix or a loopback TCP socket. Empty if that end has gone.
std::optional<uid_t> peer_user(const Fd& socket);
// Where the process at the other end of a Unix socket may run. Empty if that cannot be told.
std::vector<int> peer_cpus(const Fd& socket);
// A pidfd for the other end of a Unix socket. Empty if that is in a process namespace which this one cannot see.
Fd open_peer_process(const Fd& socket);

// Blocks until one of the poll(2) `events` occurs on `fd`, and returns false if `timeout` passes first.
bool await_fd(int fd, short events, Nanos timeout);

}  // namespace afdlink
