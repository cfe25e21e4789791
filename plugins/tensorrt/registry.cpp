#include "tensorrt/registry.h"

#include <dlfcn.h>

#include <cstring>
#include <string>

#include "tensorrt/identity.h"

namespace trt_fuse {

// The handle is never closed: the registry has to outlive us.
std::optional<Registry> Registry::open(char const* library, int flags) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL | flags);
  if (!handle) return std::nullopt;
  auto const version = reinterpret_cast<int32_t (*)()>(dlsym(handle, "getInferLibVersion"));
  auto const registry = reinterpret_cast<void* (*)()>(dlsym(handle, "getPluginRegistry"));
  if (!version || !registry) return std::nullopt;
  for (RegistrySlots const& slots : kRegistrySlots) {
    if (slots.major_version == version() / 10000 && registry()) return Registry(registry(), slots);
  }
  return std::nullopt;
}

// TensorRT-RTX goes by another name, and must stay out: it aborts once a plugin is created.
std::vector<Registry> Registry::open_by_name(int flags) {
  std::vector<Registry> found;
  for (RegistrySlots const& slots : kRegistrySlots) {
    for (std::string const stem : {"libnvinfer.so.", "libnvinfer_lean.so."}) {
      auto const registry = open((stem + std::to_string(slots.major_version)).c_str(), flags);
      if (registry) found.push_back(*registry);
    }
  }
  return found;
}

std::vector<Registry> Registry::loaded() { return open_by_name(RTLD_NOLOAD); }

std::vector<Registry> Registry::installed() { return open_by_name(0); }

bool Registry::is_tensorrt(void const* address) {
  Dl_info info{};
  return dladdr(address, &info) && std::strstr(info.dli_fname, "libnvinfer");
}

template <class Result, class... Arguments>
Result Registry::call(int slot, Arguments... arguments) const {
  using Method = Result (*)(void*, Arguments...);
  return (*static_cast<Method const* const*>(registry_))[slot](registry_, arguments...);
}

void Registry::add(trt::IPluginCreatorV3One& creator) const {
  char const* const name = creator.getPluginName();
  if (call<void*>(slots_.get_creator, name, kPluginVersion, kPluginNamespace)) return;
  call<bool>(slots_.register_creator, static_cast<trt::IPluginCreatorInterface*>(&creator),
             kPluginNamespace);
}

}  // namespace trt_fuse
