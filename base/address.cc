#include "afdlink/base/address.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <netdb.h>

#include <array>
#include <charconv>
#include <cstring>
#include <memory>

#include "afdlink/base/fd.h"

namespace afdlink {

HostPort HostPort::parse(const std::string& address) {
  const size_t colon = address.rfind(':');
  const char* const end = address.data() + address.size();
  HostPort result{address.substr(0, colon)};
  const auto parsed = std::from_chars(address.data() + (colon + 1), end, result.port);
  const bool bracketed = result.host.starts_with('[') && result.host.ends_with(']');
  if (bracketed) result.host = result.host.substr(1, result.host.size() - 2);
  if (colon == std::string::npos || parsed.ec != std::errc() || parsed.ptr != end || result.host.empty() ||
      bracketed != (result.host.find(':') != std::string::npos)) {
    throw InvalidArgument("'{}' is not HOST:PORT or [IPV6]:PORT, with a port from 0 to 65535", address);
  }
  return result;
}

std::string HostPort::text() const {
  const bool needs_brackets = host.find(':') != std::string::npos && !host.starts_with('[');
  return needs_brackets ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

Address::Address(const std::string& address) {
  const auto [name, number] = HostPort::parse(address);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = ::getaddrinfo(name.c_str(), nullptr, &hints, &first)) {
    throw Unavailable("cannot look up '{}': {}", name, ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> list(first, ::freeaddrinfo);
  // Whoever listens on a name and whoever dials it must choose alike, whatever order their resolvers prefer.
  const addrinfo* chosen = first;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = first;
  std::memcpy(&storage_, chosen->ai_addr, chosen->ai_addrlen);
  storage_.v6.sin6_port = htons(number);
}

Address Address::local(int socket) {
  Address address;
  socklen_t size = sizeof address.storage_;
  ::getsockname(socket, reinterpret_cast<sockaddr*>(&address.storage_), &size);
  return address;
}

Address Address::remote(int socket) {
  Address address;
  socklen_t size = sizeof address.storage_;
  ::getpeername(socket, reinterpret_cast<sockaddr*>(&address.storage_), &size);
  return address;
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> name{};
  return ::getnameinfo(data(), size(), name.data(), name.size(), nullptr, 0, NI_NUMERICHOST) == 0 ? name.data() : "?";
}

bool Address::is_loopback() const {
  return family() == AF_INET ? ntohl(storage_.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
                             : IN6_IS_ADDR_LOOPBACK(&storage_.v6.sin6_addr);
}

bool Address::is_wildcard() const {
  return family() == AF_INET ? storage_.v4.sin_addr.s_addr == INADDR_ANY
                             : IN6_IS_ADDR_UNSPECIFIED(&storage_.v6.sin6_addr);
}

std::string Address::source_host() const {
  const Fd socket(checked(::socket(family(), SOCK_DGRAM | SOCK_CLOEXEC, 0), "create a socket"));
  if (::connect(socket.get(), data(), size()) < 0)
    throw Unavailable("cannot find a route to {}: {}", host(), errno_text());
  return local(socket.get()).host();
}

std::string Address::kernel_text() const {
  if (family() == AF_INET) return fmt::format("{:08X}:{:04X}", storage_.v4.sin_addr.s_addr, port());
  return fmt::format("{:08X}:{:04X}", fmt::join(storage_.v6.sin6_addr.s6_addr32, ""), port());
}

}  // namespace afdlink
