// Attributes to and from plugin fields. An engine stores them, so this is a stored format: every
// attribute by name (flags and integers as INT32, reals as FLOAT32, text and choices as NUL-ended
// CHAR), and `format_version`.
#pragma once

#include <deque>
#include <span>

#include "tensorrt/api.h"
#include "tensorrt/attribute.h"

namespace trt_fuse {

constexpr int32_t kFieldFormatVersion = 1;

// Sets each attribute that has a field. Throws on a field that it can't take whole.
void read_fields(trt::PluginFieldCollection const& fields, std::span<Attribute const> attributes);

// Owns a collection of fields and all that it points to.
class Fields {
 public:
  enum class Content { kNames, kValues };

  Fields(std::span<Attribute const> attributes, Content content);
  Fields(Fields const&) = delete;

  trt::PluginFieldCollection const* collection() const { return &collection_; }
  // As "name=value name=value". Different values give different text; a long one is hashed.
  std::string const& text() const { return text_; }

 private:
  void add(char const* name, int32_t value);
  void add(char const* name, float value);
  void add(char const* name, std::string const& value);
  void add(trt::PluginField field, size_t bytes, std::string const& value_text);

  std::deque<std::string> data_;  // a deque never moves its elements
  std::vector<trt::PluginField> fields_;
  trt::PluginFieldCollection collection_{};
  std::string text_;
};

}  // namespace trt_fuse
