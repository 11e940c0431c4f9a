// Turns a channel's bytes into those on the wire, and back. It touches no socket.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace afdlink {

class Cipher {
 public:
  virtual ~Cipher() = default;

  // The peer has proved that it knows the secret.
  virtual bool established() const = 0;
  // Held back until it is established.
  virtual void encrypt(std::string_view plain) = 0;
  // Appends to `plain`. Throws Unavailable if the peer is not to be believed.
  virtual void decrypt(std::string_view wire, std::string& plain) = 0;
  // What the calls above have left to send.
  virtual std::string take_output() = 0;
};

// Makes the cipher of a new connection. Empty in a cluster that has no secret.
using Ciphers = std::function<std::unique_ptr<Cipher>(bool dialled)>;

inline constexpr const char* kMakeSecret = "(umask 077; head -c 32 /dev/urandom | base64 >afdlink.secret)";

// TLS 1.3, with the file's contents as a pre-shared key. Empty if `secret_file` is. Throws InvalidArgument.
Ciphers tls_with_secret(const std::string& secret_file);

}  // namespace afdlink
