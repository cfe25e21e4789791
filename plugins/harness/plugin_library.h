#pragma once

#include <string>
#include <string_view>

#include "tensorrt/api.h"

namespace trt_fuse {

// A plugin library, opened through the entry points that TensorRT uses. It is never closed.
class PluginLibrary {
 public:
  explicit PluginLibrary(char const* path);

  trt::IPluginCreatorV3One& creator(std::string_view op) const;

  // Runs `step`, and if that returns false, throws what the plugin reported meanwhile.
  template <class Step>
  void expect(char const* step_name, Step step) const {
    start_listening();
    bool const succeeded = step();
    std::string const message = stop_listening();
    if (!succeeded) fail(step_name, message);
  }

  // The same for a question, which fails only if the plugin reports an error.
  template <class Question>
  auto ask(Question question) const {
    start_listening();
    auto const answer = question();
    if (std::string const message = stop_listening(); !message.empty()) fail("", message);
    return answer;
  }

 private:
  void start_listening() const;
  std::string stop_listening() const;
  [[noreturn]] static void fail(char const* step_name, std::string const& message);

  trt::IPluginCreatorInterface* const* (*get_creators_)(int32_t&);
  void (*set_error_handler_)(void (*)(char const*, char const*));
};

// Throws unless `object` says that it is version 1.0 of this C++ interface.
void check_interface(trt::IVersionedInterface const* object, std::string_view kind);

}  // namespace trt_fuse
