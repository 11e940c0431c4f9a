#include "afdlink/base/socket.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <sstream>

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
Fd dial(Fd socket, const Address& address, const std::string& name) {
  if (!connect_to(socket, address)) throw Unavailable("cannot connect to {}: {}", name, errno_text());
  return socket;
}

ucred unix_peer(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a socket's peer");
  return peer;
}

// On loopback the other end is in the kernel's table of sockets too, with its owner.
std::optional<uid_t> owner_in_tcp_table(const sockaddr_in& own, const sockaddr_in& peer) {
  const std::string established = fmt::format(" {:08X}:{:04X} {:08X}:{:04X} 01 ", peer.sin_addr.s_addr,
                                              ntohs(peer.sin_port), own.sin_addr.s_addr, ntohs(own.sin_port));
  std::ifstream table("/proc/self/net/tcp");
  for (std::string line; std::getline(table, line);) {
    const size_t found = line.find(established);
    if (found == std::string::npos) continue;
    std::string skipped;
    uid_t user = 0;
    uint64_t inode = 0;
    std::istringstream(line.substr(found + established.size())) >> skipped >> skipped >> skipped >> user >> skipped >>
        inode;
    if (inode != 0) return user;  // A socket that no process holds is listed as root's.
  }
  return std::nullopt;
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

Fd dial_tcp(const std::string& address, const std::string& from_host) {
  Fd socket = open_socket(AF_INET);
  const sockaddr_in from = tcp_address(from_host + ":0");
  enable(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT);
  checked(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&from), sizeof from), "bind a socket");
  return dial(std::move(socket), tcp_address(address), address);
}

Fd listen_unix(const std::string& path) {
  const sockaddr_un address = unix_address(path);
  if (struct stat status{}; ::lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode)) {
    const Fd probe = open_socket(AF_UNIX);
    if (connect_to(probe, address)) throw Unavailable("another server listens on {}; choose another --socket", path);
    if (errno == ECONNREFUSED) ::unlink(path.c_str());
  }
  Fd socket = listen_on(AF_UNIX, address, path);
  checked(::chmod(path.c_str(), 0660), "set a socket's permissions");
  return socket;
}

Fd dial_unix(const std::string& path) { return dial(open_socket(AF_UNIX), unix_address(path), path); }

Fd accept_connection(const Fd& listener) {
  return Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

std::optional<uid_t> peer_user(const Fd& socket) {
  sockaddr_in own{};
  sockaddr_in peer{};
  socklen_t own_size = sizeof own;
  socklen_t peer_size = sizeof peer;
  checked(::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own), &own_size), "read a socket's address");
  if (own.sin_family == AF_UNIX) return unix_peer(socket).uid;
  if (::getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer), &peer_size) < 0) return std::nullopt;
  const std::optional<uid_t> user = owner_in_tcp_table(own, peer);
  return user ? user : owner_in_tcp_table(own, peer);  // A table that changes while it is read may skip a line.
}

Fd open_peer_process(const Fd& socket) {
  return Fd(static_cast<int>(::syscall(SYS_pidfd_open, unix_peer(socket).pid, 0)));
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
