#include "afdlink/base/socket.h"

#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <fstream>
#include <sstream>

namespace afdlink {
namespace {

sockaddr_un unix_address(const std::string& path) {
  sockaddr_un result{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof result.sun_path) {
    throw InvalidArgument("the socket path '{}' must have 1 to {} bytes", path, sizeof result.sun_path - 1);
  }
  path.copy(result.sun_path, path.size());
  return result;
}

void enable(const Fd& socket, int level, int option, int value = 1) {
  checked(::setsockopt(socket.get(), level, option, &value, sizeof value), "set a socket option");
}

Fd open_socket(int family) {
  Fd socket(checked(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "create a socket"));
  if (family != AF_UNIX) {
    enable(socket, IPPROTO_TCP, TCP_NODELAY);                  // Accepted sockets inherit these.
    enable(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 10s / 1ms);  // Or a dead path is tried for a quarter of an hour.
    enable(socket, SOL_SOCKET, SO_REUSEADDR);
  }
  return socket;
}

Fd listen_on(const sockaddr* address, socklen_t size, const std::string& name) {
  Fd socket = open_socket(address->sa_family);
  if (::bind(socket.get(), address, size) < 0 || ::listen(socket.get(), SOMAXCONN) < 0) {
    throw Unavailable("cannot listen on {}: {}", name, errno_text());
  }
  return socket;
}

Fd dial(Fd socket, const sockaddr* address, socklen_t size, const std::string& name) {
  if (::connect(socket.get(), address, size) < 0 && errno != EINPROGRESS) {
    throw Unavailable("cannot connect to {}: {}", name, errno_text());
  }
  return socket;
}

const sockaddr* generic(const sockaddr_un& address) { return reinterpret_cast<const sockaddr*>(&address); }

ucred unix_peer(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a socket's peer");
  return peer;
}

// On loopback the other end is in the kernel's table of sockets too, with its owner.
std::optional<uid_t> owner_in_tcp_table(const Address& own, const Address& peer) {
  const std::string established = fmt::format(" {} {} 01 ", peer.kernel_text(), own.kernel_text());
  std::ifstream table(own.family() == AF_INET ? "/proc/self/net/tcp" : "/proc/self/net/tcp6");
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

Fd listen_tcp(const Address& address) { return listen_on(address.data(), address.size(), address.text()); }

Fd dial_tcp(const Address& address, const std::optional<Address>& from) {
  Fd socket = open_socket(address.family());
  if (from && from->family() == address.family() && from->is_loopback() && address.is_loopback()) {
    enable(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT);
    checked(::bind(socket.get(), from->data(), from->size()), "bind a socket");
  }
  return dial(std::move(socket), address.data(), address.size(), address.text());
}

Fd listen_unix(const std::string& path) {
  const sockaddr_un address = unix_address(path);
  if (struct stat status{}; ::lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode)) {
    const Fd probe = open_socket(AF_UNIX);
    if (::connect(probe.get(), generic(address), sizeof address) == 0) {
      throw Unavailable("another server listens on {}; choose another --socket", path);
    }
    if (errno == ECONNREFUSED) ::unlink(path.c_str());
  }
  Fd socket = listen_on(generic(address), sizeof address, path);
  checked(::chmod(path.c_str(), 0660), "set a socket's permissions");
  return socket;
}

Fd dial_unix(const std::string& path) {
  const sockaddr_un address = unix_address(path);
  return dial(open_socket(AF_UNIX), generic(address), sizeof address, path);
}

Fd accept_connection(const Fd& listener) {
  return Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

std::optional<uid_t> peer_user(const Fd& socket) {
  const Address own = Address::local(socket.get());
  if (own.family() == AF_UNIX) return unix_peer(socket).uid;
  const Address peer = Address::remote(socket.get());
  if (peer.family() == AF_UNSPEC) return std::nullopt;
  const std::optional<uid_t> user = owner_in_tcp_table(own, peer);
  return user ? user : owner_in_tcp_table(own, peer);  // A table that changes while it is read may skip a line.
}

std::vector<int> peer_cpus(const Fd& socket) {
  const pid_t pid = unix_peer(socket).pid;
  cpu_set_t set{};
  std::vector<int> cpus;
  if (pid == 0 || ::sched_getaffinity(pid, sizeof set, &set) < 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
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
