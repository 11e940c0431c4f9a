#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "afdlink/base/error.h"

namespace afdlink {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  static Fd duplicate(int fd) { return Fd(checked(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor")); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace afdlink
