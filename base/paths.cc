#include "afdlink/base/paths.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "afdlink/base/error.h"

namespace afdlink {
namespace {

constexpr const char* kSystemRuntimeDir = "/run/afdlink";
constexpr const char* kSocketName = "/server.sock";

std::string environment(const char* name) {
  const char* value = ::secure_getenv(name);
  return value == nullptr ? "" : value;
}

bool is_trusted_directory(const std::string& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && (status.st_mode & S_IWOTH) == 0 &&
         (status.st_uid == ::geteuid() || status.st_uid == 0);
}

}  // namespace

std::string default_runtime_dir() {
  if (::geteuid() == 0) return kSystemRuntimeDir;
  const std::string user_dir = environment("XDG_RUNTIME_DIR");
  return user_dir.empty() ? fmt::format("/tmp/afdlink-{}", ::geteuid()) : user_dir + "/afdlink";
}

void prepare_runtime_dir(const std::string& path) {
  if (::mkdir(path.c_str(), 0750) < 0 && errno != EEXIST) {
    throw Unavailable("cannot create the runtime directory {}: {}", path, errno_text());
  }
  if (!is_trusted_directory(path)) {
    throw Unavailable("the runtime directory {} must be a directory of yours that others cannot write to", path);
  }
}

std::string default_server_socket(const std::string& runtime_dir) {
  const std::string chosen = environment("AFDLINK_SOCKET");
  return chosen.empty() ? runtime_dir + kSocketName : chosen;
}

bool has_own_server() {
  const std::string own_dir = default_runtime_dir();
  return is_trusted_directory(own_dir) && ::access((own_dir + kSocketName).c_str(), F_OK) == 0;
}

std::string default_rank_socket() {
  return default_server_socket(has_own_server() ? default_runtime_dir() : kSystemRuntimeDir);
}

}  // namespace afdlink
