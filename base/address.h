// TCP addresses. As text, one is HOST:PORT, where HOST is a name, an IPv4 address or an IPv6 address in brackets.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <string>

namespace afdlink {

inline constexpr const char* kLoopback = "127.0.0.1";

struct HostPort {
  std::string host;  // Without brackets.
  uint16_t port = 0;

  static HostPort parse(const std::string& address);  // Throws InvalidArgument.
  std::string text() const;
};

class Address {
 public:
  // Blocks while a name is looked up, and takes its IPv4 address if it has one. Throws InvalidArgument or Unavailable.
  explicit Address(const std::string& address);
  Address(const std::string& host, uint16_t port) : Address(HostPort{host, port}.text()) {}
  // The two ends of a socket. Their family is AF_UNSPEC if there is no such end.
  static Address local(int socket);
  static Address remote(int socket);

  int family() const { return storage_.v6.sin6_family; }
  const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return family() == AF_INET ? sizeof storage_.v4 : sizeof storage_.v6; }

  std::string host() const;  // In numbers.
  uint16_t port() const { return ntohs(storage_.v6.sin6_port); }
  std::string text() const { return HostPort{host(), port()}.text(); }
  bool is_loopback() const;
  bool is_wildcard() const;
  // This machine's own address on the route there. Nothing is sent.
  std::string source_host() const;
  // As /proc/net/tcp and tcp6 print it.
  std::string kernel_text() const;

 private:
  Address() = default;

  union {
    sockaddr_in6 v6;  // Its family and port are where v4 has them.
    sockaddr_in v4;
  } storage_{};
};

}  // namespace afdlink
