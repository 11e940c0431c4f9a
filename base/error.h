#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace afdlink {

enum class ErrorCode : uint8_t { kInvalidArgument, kTimeout, kPeerLost, kRemoteError, kSpecMismatch, kUnavailable };

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

template <ErrorCode Code>
class ErrorOf : public Error {
 public:
  template <typename... Args>
  explicit ErrorOf(fmt::format_string<Args...> format, Args&&... args)
      : Error(Code, fmt::format(format, std::forward<Args>(args)...)) {}
};

using InvalidArgument = ErrorOf<ErrorCode::kInvalidArgument>;
using Timeout = ErrorOf<ErrorCode::kTimeout>;
using PeerLost = ErrorOf<ErrorCode::kPeerLost>;
using RemoteError = ErrorOf<ErrorCode::kRemoteError>;
using SpecMismatch = ErrorOf<ErrorCode::kSpecMismatch>;
using Unavailable = ErrorOf<ErrorCode::kUnavailable>;

// Throws the type that `code` names, for errors that crossed a socket.
[[noreturn]] void throw_error(ErrorCode code, const std::string& message);

std::string errno_text(int number = errno);

// Returns the result of a system call, or throws Unavailable("cannot <action>: <errno text>") if it is negative.
template <typename Result>
Result checked(Result result, const char* action) {
  if (result < 0) throw Unavailable("cannot {}: {}", action, errno_text());
  return result;
}

}  // namespace afdlink
