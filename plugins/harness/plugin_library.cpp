#include "harness/plugin_library.h"

#include <dlfcn.h>

#include <span>
#include <stdexcept>
#include <utility>

namespace trt_fuse {
namespace {

thread_local std::string reported;

template <class Function>
Function entry_point(void* library, char const* name) {
  void* const address = dlsym(library, name);
  if (!address) throw std::runtime_error(std::string("the plugin library lacks ") + name);
  return reinterpret_cast<Function>(address);
}

}  // namespace

PluginLibrary::PluginLibrary(char const* path) {
  void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  entry_point<void (*)(trt::ILoggerFinder*)>(library, "setLoggerFinder")(nullptr);
  get_creators_ = entry_point<decltype(get_creators_)>(library, "getCreators");
  set_error_handler_ =
      entry_point<decltype(set_error_handler_)>(library, "trt_fuse_set_error_handler");
}

trt::IPluginCreatorV3One& PluginLibrary::creator(std::string_view op) const {
  int32_t count = 0;
  auto const* const creators = get_creators_(count);
  for (trt::IPluginCreatorInterface* const candidate : std::span(creators, count)) {
    check_interface(candidate, "PLUGIN CREATOR_V3ONE");
    auto& creator = *static_cast<trt::IPluginCreatorV3One*>(candidate);
    if (creator.getPluginName() == op) return creator;
  }
  throw std::invalid_argument("the plugin library has no op named " + std::string(op));
}

void PluginLibrary::start_listening() const {
  set_error_handler_(
      [](char const* op, char const* message) { reported = std::string(op) + ": " + message; });
}

std::string PluginLibrary::stop_listening() const {
  set_error_handler_(nullptr);
  return std::exchange(reported, {});
}

void PluginLibrary::fail(char const* step_name, std::string const& message) {
  throw std::runtime_error(message.empty() ? std::string(step_name) + " failed" : message);
}

void check_interface(trt::IVersionedInterface const* object, std::string_view kind) {
  if (object && object->getAPILanguage() == trt::APILanguage::kCPP) {
    trt::InterfaceInfo const info = object->getInterfaceInfo();
    if (info.kind == kind && info.major == 1 && info.minor == 0) return;
  }
  throw std::runtime_error("the plugin doesn't offer " + std::string(kind) + " 1.0");
}

}  // namespace trt_fuse
