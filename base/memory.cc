#include "afdlink/base/memory.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

namespace afdlink {
namespace {

std::byte* map(uint64_t bytes, int protection, int flags, int fd, uint64_t offset) {
  void* data = ::mmap(nullptr, bytes, protection, flags, fd, static_cast<off_t>(offset));
  if (data == MAP_FAILED) throw Unavailable("cannot map {} bytes: {}", bytes, errno_text());
  return static_cast<std::byte*>(data);
}

}  // namespace

uint64_t installed_memory() { return ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE); }

Fd create_shared_memory(const char* name, uint64_t bytes) {
  // Past the machine's memory, the kernel answers fallocate with the OOM killer instead of an error.
  if (const uint64_t installed = installed_memory(); bytes > installed) {
    throw Unavailable("cannot allocate {} bytes for {}: this machine has {} bytes of memory", bytes, name, installed);
  }
  Fd fd(checked(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory"));
  while (::fallocate(fd.get(), 0, 0, static_cast<off_t>(bytes)) < 0) {
    if (errno != EINTR) throw Unavailable("cannot allocate {} bytes for {}: {}", bytes, name, errno_text());
  }
  checked(::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), "seal shared memory");
  return fd;
}

void forbid_new_writers(int fd) {
  checked(::fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL), "seal shared memory");
}

void check_shared_memory(int fd, uint64_t offset, uint64_t bytes) {
  const int seals = ::fcntl(fd, F_GET_SEALS);
  // In a hugetlbfs memfd, touching a page that its owner has punched out can raise SIGBUS.
  struct statfs system {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstatfs(fd, &system) < 0 || system.f_type != TMPFS_MAGIC) {
    throw InvalidArgument("shared memory must be a plain memfd, sealed against shrinking");
  }
  struct stat status {};
  checked(::fstat(fd, &status), "read the size of shared memory");
  const auto size = static_cast<uint64_t>(status.st_size);
  if (offset > size || bytes > size - offset) {
    throw InvalidArgument("shared memory has {} bytes, too few for {} at offset {}", size, bytes, offset);
  }
}

Mapping::Mapping(int fd, uint64_t offset, uint64_t bytes, Access access) {
  check_shared_memory(fd, offset, bytes);
  data_ =
      map(bytes, access == Access::kWrite ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED | MAP_POPULATE, fd, offset);
  bytes_ = bytes;
}

Mapping Mapping::anonymous(uint64_t bytes) {
  Mapping mapping;
  if (bytes == 0) return mapping;
  mapping.data_ = map(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  mapping.bytes_ = bytes;
  ::madvise(mapping.data_, bytes, MADV_HUGEPAGE);  // A hint: refused where huge pages are off.
  return mapping;
}

Mapping::~Mapping() {
  if (data_ != nullptr) ::munmap(data_, bytes_);
}

}  // namespace afdlink
