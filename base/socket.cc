#include "afdlink/base/socket.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace afdlink {
namespace {

sockaddr_in tcp_address(const std::string& address) {
  const size_t colon = address.rfind(':');
  const char* const end = address.data() + address.size();
  uint16_t port = 0;
  const auto parsed = std::from_chars(address.data() + (colon + 1), end, port);
  if (colon == std::string::npos || parsed.ec != std::errc() || parsed.ptr != end) {
    throw InvalidArgument("'{}' is not HOST:PORT with a port from 0 to 65535", address);
  }
  const std::string host = address.substr(0, colon);
  sockaddr_in result{.sin_family = AF_INET, .sin_port = htons(port)};
  if (::inet_pton(AF_INET, host == "localhost" ? "127.0.0.1" : host.c_str(), &result.sin_addr) != 1 ||
      ntohl(result.sin_addr.s_addr) >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET) {
    throw InvalidArgument("'{}' is not on IPv4 loopback: afdlink has no authentication, so use 127.0.0.1", address);
  }
  return result;
}

sockaddr_un unix_address(const std::string& path) {
  sockaddr_un result{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof result.sun_path) {
    throw InvalidArgument("the socket path '{}' must have 1 to {} bytes", path, sizeof result.sun_path - 1);
  }
  path.copy(result.sun_path, path.size());
  return result;
}

void enable(const Fd& socket, int level, int option) {
  const int on = 1;
  checked(::setsockopt(socket.get(), level, option, &on, sizeof on), "set a socket option");
}

Fd open_socket(int family) {
  Fd socket(checked(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "create a socket"));
  if (family == AF_INET) {
    enable(socket, IPPROTO_TCP, TCP_NODELAY);  // Accepted sockets inherit it.
    enable(socket, SOL_SOCKET, SO_REUSEADDR);
  }
  return socket;
}

template <typename Address>
Fd listen_on(int family, const Address& address, const std::string& name) {
  Fd socket = open_socket(family);
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) < 0 ||
      ::listen(socket.get(), SOMAXCONN) < 0) {
    throw Unavailable("cannot listen on {}: {}", name, errno_text());
  }
  return socket;
}

template <typename Address>
bool connect_to(const Fd& socket, const Address& address) {
  return ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
         errno == EINPROGRESS;
}

template <typename Address>
Fd dial(int family, const Address& address, const std::string& name) {
  Fd socket = open_socket(family);
  if (!connect_to(socket, address)) throw Unavailable("cannot connect to {}: {}", name, errno_text());
  return socket;
}

}  // namespace

void check_tcp_address(const std::string& address) { tcp_address(address); }

Fd listen_tcp(const std::string& address) { return listen_on(AF_INET, tcp_address(address), address); }

std::string local_address(const Fd& socket) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  checked(::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size), "read a socket's address");
  std::array<char, INET_ADDRSTRLEN> host{};
  return fmt::format("{}:{}", ::inet_ntop(AF_INET, &address.sin_addr, host.data(), host.size()),
                     ntohs(address.sin_port));
}

Fd dial_tcp(const std::string& address) { return dial(AF_INET, tcp_address(address), address); }

Fd listen_unix(const std::string& path) {
  const sockaddr_un address = unix_address(path);
  if (struct stat status{}; ::lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode)) {
    const Fd probe = open_socket(AF_UNIX);
    if (connect_to(probe, address)) throw Unavailable("another server listens on {}; choose another --socket", path);
    if (errno == ECONNREFUSED) ::unlink(path.c_str());
  }
  return listen_on(AF_UNIX, address, path);
}

Fd dial_unix(const std::string& path) { return dial(AF_UNIX, unix_address(path), path); }

Fd accept_connection(const Fd& listener) {
  return Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

bool await_fd(int fd, short events, Nanos timeout) {
  const Nanos deadline = now() + timeout;
  pollfd request{.fd = fd, .events = events};
  do {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(std::clamp<Nanos>(deadline - now(), 0s, 60s));
    if (::poll(&request, 1, static_cast<int>(left.count())) > 0) return true;
  } while (now() < deadline);
  return false;
}

}  // namespace afdlink
