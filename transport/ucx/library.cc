#include "afdlink/transport/ucx/library.h"

#include <dlfcn.h>

#include <cstdlib>

#include "afdlink/base/error.h"

namespace afdlink {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): a server opens its transports before it starts a thread.
Ucx load() {
  // These are read as the library loads. Whatever the user has set stands.
  for (const auto& [name, value] :
       {std::pair("UCX_MODULES", "^cuda,rocm,ze"),  // A server loads no GPU runtime.
        {"UCX_MEM_EVENTS", "no"},                   // Every region is registered by hand.
        {"UCX_RCACHE_ENABLE", "no"},
        {"UCX_TCP_TX_SEG_SIZE", "256K"},  // In segments of 8 KiB, puts take 3 times as long.
        {"UCX_TCP_RX_SEG_SIZE", "256K"},
        {"UCX_WARN_UNUSED_ENV_VARS", "no"},  // Not every version has each of these.
        {"UCX_ERROR_SIGNALS", ""},
        {"UCX_DEBUG_SIGNO", "0"}}) {
    ::setenv(name, value, 0);
  }
  void* library = ::dlopen("libucp.so.0", RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) throw Unavailable("cannot load UCX: {}; install it (libucx0 on Debian)", ::dlerror());
  const auto find = [&](const char* name) {
    void* function = ::dlsym(library, name);
    if (function == nullptr) throw Unavailable("this UCX has no {}; install 1.13 or later", name);
    return function;
  };
#define AFDLINK_FIND(name) reinterpret_cast<decltype(&::name)>(find(#name)),
  return {AFDLINK_UCX_FUNCTIONS(AFDLINK_FIND)};
#undef AFDLINK_FIND
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

const Ucx& ucx() {
  static const Ucx functions = load();
  return functions;
}

void check_ucx(ucs_status_t status, const char* action) {
  if (status != UCS_OK) throw Unavailable("UCX cannot {}: {}", action, ucx().ucs_status_string(status));
}

}  // namespace afdlink
