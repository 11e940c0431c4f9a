#include "afdlink/base/error.h"

#include <system_error>

namespace afdlink {

void throw_error(ErrorCode code, const std::string& message) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      throw InvalidArgument("{}", message);
    case ErrorCode::kTimeout:
      throw Timeout("{}", message);
    case ErrorCode::kPeerLost:
      throw PeerLost("{}", message);
    case ErrorCode::kRemoteError:
      throw RemoteError("{}", message);
    case ErrorCode::kSpecMismatch:
      throw SpecMismatch("{}", message);
    case ErrorCode::kUnavailable:
      break;
  }
  throw Unavailable("{}", message);
}

std::string errno_text(int number) { return std::generic_category().message(number); }

}  // namespace afdlink
