#include "tensorrt/fields.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace trt_fuse {
namespace {

using FieldType = trt::PluginFieldType;

constexpr char kVersionField[] = "format_version";

[[noreturn]] void refuse(trt::PluginField const& field, std::string const& problem) {
  throw std::invalid_argument("attribute '" + std::string(field.name) + "' " + problem);
}

// Field data has no promised alignment.
template <class T>
T scalar(trt::PluginField const& field) {
  if (field.length != 1) refuse(field, "must be a single value");
  T value;
  std::memcpy(&value, field.data, sizeof(T));
  return value;
}

void read(trt::PluginField const& field, int32_t* member) {
  if (field.type != FieldType::kINT32 && field.type != FieldType::kINT64) {
    refuse(field, "must be an integer");
  }
  int64_t const value =
      field.type == FieldType::kINT32 ? scalar<int32_t>(field) : scalar<int64_t>(field);
  if (!std::in_range<int32_t>(value)) refuse(field, "must fit in 32 bits");
  *member = value;
}

void read(trt::PluginField const& field, bool* member) {
  int32_t value = 0;
  read(field, &value);
  if (value != 0 && value != 1) refuse(field, "must be 0 or 1");
  *member = value;
}

void read(trt::PluginField const& field, float* member) {
  if (field.type != FieldType::kFLOAT32 && field.type != FieldType::kFLOAT64) {
    refuse(field, "must be a float");
  }
  *member = field.type == FieldType::kFLOAT32 ? scalar<float>(field) : scalar<double>(field);
}

void read(trt::PluginField const& field, std::string* member) {
  if (field.type != FieldType::kCHAR || field.length < 0) refuse(field, "must be a string");
  std::string_view text(static_cast<char const*>(field.data), field.length);
  while (text.ends_with('\0')) text.remove_suffix(1);
  *member = text;
}

void read(trt::PluginField const& field, Choice const& choice) {
  std::string text;
  read(field, &text);
  auto const found = std::ranges::find(choice.names, text);
  if (found == choice.names.end()) {
    std::string names;
    for (std::string const& name : choice.names) names += (names.empty() ? "" : ", ") + name;
    refuse(field, "must be one of " + names);
  }
  choice.set(found - choice.names.begin());
}

void check_version(trt::PluginField const& field) {
  int32_t version = 0;
  read(field, &version);
  if (version < 1 || version > kFieldFormatVersion) {
    throw std::invalid_argument("the engine's fields have format " + std::to_string(version) +
                                ", which this library can't read; upgrade trt-fuse");
  }
}

}  // namespace

void read_fields(trt::PluginFieldCollection const& fields, std::span<Attribute const> attributes) {
  std::vector<trt::PluginField> given(fields.fields, fields.fields + fields.nbFields);
  std::erase_if(given, [](trt::PluginField const& field) { return !field.name || !field.data; });
  // The version goes first: it explains any other field that looks wrong.
  for (trt::PluginField const& field : given) {
    if (field.name == std::string_view(kVersionField)) check_version(field);
  }
  for (trt::PluginField const& field : given) {
    std::string_view const name = field.name;
    if (name == kVersionField) continue;
    auto const attribute = std::ranges::find(attributes, name, &Attribute::name);
    if (attribute == attributes.end()) refuse(field, "is unknown");
    std::visit([&](auto const& member) { read(field, member); }, attribute->member);
  }
}

Fields::Fields(std::span<Attribute const> attributes, Content content) {
  for (Attribute const& attribute : attributes) {
    std::visit(
        [&]<class Member>(Member const& member) {
          if constexpr (std::is_same_v<Member, Choice>) {
            add(attribute.name, member.names.at(member.get()));
          } else {
            add(attribute.name, *member);
          }
        },
        attribute.member);
  }
  if (content == Content::kValues) {
    add(kVersionField, kFieldFormatVersion);
  } else {
    for (trt::PluginField& field : fields_) field.data = nullptr;
  }
  collection_.nbFields = fields_.size();
  collection_.fields = fields_.data();
}

void Fields::add(char const* name, int32_t value) {
  add({name, &value, FieldType::kINT32, 1}, sizeof(value), std::to_string(value));
}

void Fields::add(char const* name, float value) {
  char digits[32];
  char* const end = std::to_chars(std::begin(digits), std::end(digits), value).ptr;
  add({name, &value, FieldType::kFLOAT32, 1}, sizeof(value), std::string(digits, end));
}

void Fields::add(char const* name, std::string const& value) {
  int32_t const length = value.size() + 1;
  constexpr size_t kLongestShown = 200;
  add({name, value.c_str(), FieldType::kCHAR, length}, length,
      value.size() <= kLongestShown ? value : std::to_string(std::hash<std::string>{}(value)));
}

void Fields::add(trt::PluginField field, size_t bytes, std::string const& value_text) {
  field.data = data_.emplace_back(static_cast<char const*>(field.data), bytes).data();
  fields_.push_back(field);
  text_.append(text_.empty() ? "" : " ").append(field.name).append("=").append(value_text);
}

}  // namespace trt_fuse
