// How a host finds the creators. TensorRT's loadLibrary asks getCreators. Polygraphy, Triton and
// `trtexec --staticPlugins` only dlopen the library, so it also registers itself as it loads.
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <set>

#include "tensorrt/adapter.h"
#include "tensorrt/errors.h"
#include "tensorrt/registry.h"

#define TRT_FUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace trt_fuse {
namespace {

using Creators = std::vector<trt::IPluginCreatorInterface*>;

Creators make_creators() {
  Creators made;
  std::set<std::string> names;
  for (OpFactory const factory : library_ops()) {
    auto* const creator = new Creator(factory);
    std::string const name = creator->getPluginName();
    if (!names.insert(name).second) throw std::invalid_argument("two ops are named " + name);
    made.push_back(creator);
  }
  return made;
}

// Never destroyed: a registry may still use them while the process exits.
Creators const& creators() {
  static auto const* const all =
      new Creators(reporting_errors("library_ops", Creators{}, make_creators));
  return *all;
}

bool called_from_tensorrt() {
  void* frames[32];
  return std::any_of(frames, frames + backtrace(frames, std::size(frames)), Registry::is_tensorrt);
}

bool plugin_host_is_loaded() { return dlopen("libtrt_fuse_host.so", RTLD_LAZY | RTLD_NOLOAD); }

// Under LD_PRELOAD we come before TensorRT, so we load it, as linking to it would have.
[[gnu::constructor]] void register_on_load() {
  reporting_errors("registration", false, [] {
    if (called_from_tensorrt()) return true;  // loadLibrary, which fails on a registered creator
    std::vector<Registry> registries = Registry::loaded();
    if (registries.empty() && !plugin_host_is_loaded()) registries = Registry::installed();
    for (Registry const& registry : registries) {
      for (auto* const creator : creators()) registry.add(*static_cast<Creator*>(creator));
    }
    return true;
  });
}

}  // namespace

TRT_FUSE_EXPORT trt::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  count = creators().size();
  return creators().data();
}

// Required, but unused: see errors.h.
TRT_FUSE_EXPORT void setLoggerFinder(trt::ILoggerFinder*) {}

TRT_FUSE_EXPORT void trt_fuse_set_error_handler(ErrorHandler handler) {
  set_error_handler(handler);
}

}  // namespace trt_fuse
