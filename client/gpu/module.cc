#include "afdlink/client/gpu/module.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>

#include "afdlink/base/error.h"

namespace afdlink::gpu {

std::unique_ptr<Device> open_device(const std::string& name) {
  const size_t colon = std::min(name.find(':'), name.size());
  const std::string kind = name.substr(0, colon);
  const std::string number = colon == name.size() ? "0" : name.substr(colon + 1);
  int index = -1;
  const bool whole =
      std::from_chars(number.data(), number.data() + number.size(), index).ptr == number.data() + number.size();
  const auto is_plain = [](char c) { return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9'); };
  if (!whole || index < 0 || kind.empty() || !std::ranges::all_of(kind, is_plain)) {
    throw InvalidArgument("a GPU is named as in cuda:0 or hip:0");
  }

  // Never unloaded: GPU runtimes leave threads and exit handlers behind.
  void* module = ::dlopen(fmt::format("libafdlink_{}.so", kind).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module == nullptr ? nullptr : ::dlsym(module, kModuleEntry);
  if (entry == nullptr) {
    throw Unavailable("cannot use {}: {}; a back end is built only if its compiler is installed", name,
                      ::dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
  }
  try {
    const Fail fail = [](const std::string& message) { throw Unavailable("{}", message); };
    return std::unique_ptr<Device>(reinterpret_cast<decltype(&afdlink_open_device_1)>(entry)(index, fail));
  } catch (const Unavailable& error) {
    throw Unavailable("cannot use {}: {}", name, error.what());
  }
}

}  // namespace afdlink::gpu
