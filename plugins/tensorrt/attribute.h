#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

namespace trt_fuse {

// An enum that models and engines spell by name, so that its numbering is free to change.
struct Choice {
  std::vector<std::string> names;
  std::function<size_t()> get;
  std::function<void(size_t)> set;

  // `names` are in the order of the enum's values.
  template <class Enum>
  Choice(Enum* member, std::vector<std::string> names)
      : names(std::move(names)),
        get([member] { return static_cast<size_t>(*member); }),
        set([member](size_t index) { *member = static_cast<Enum>(index); }) {}
};

// Binds a name to a member of an op. The member's initial value is the default.
struct Attribute {
  char const* name;
  std::variant<bool*, int32_t*, float*, std::string*, Choice> member;
};

}  // namespace trt_fuse
