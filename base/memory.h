#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "afdlink/base/fd.h"

namespace afdlink {

// A multiple of the page size of every platform we run on. Offsets passed to Mapping are multiples of it.
inline constexpr uint64_t kMapAlignment = 64 << 10;

uint64_t installed_memory();

// A zeroed memfd whose pages exist and whose size is sealed, so no holder can make another's access fault.
Fd create_shared_memory(const char* name, uint64_t bytes);

// From now on, only the mappings that exist can write to it.
void forbid_new_writers(int fd);

// Throws InvalidArgument unless `fd` is a memfd that has these bytes and cannot shrink.
void check_shared_memory(int fd, uint64_t offset, uint64_t bytes);

enum class Access : uint8_t { kRead, kWrite };

class Mapping {
 public:
  Mapping() = default;
  // Checks, maps and faults in part of a memfd.
  Mapping(int fd, uint64_t offset, uint64_t bytes, Access access);
  // Private, zeroed memory that takes up pages only where it is touched.
  static Mapping anonymous(uint64_t bytes);

  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  uint64_t size() const { return bytes_; }

 private:
  std::byte* data_ = nullptr;
  uint64_t bytes_ = 0;
};

}  // namespace afdlink
