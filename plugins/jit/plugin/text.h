// Reading the plugin's text attributes.
#pragma once

#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace trt_fuse {

// Text without a separator is one piece, even if it is empty.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (size_t end; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
    pieces.push_back(text.substr(0, end));
  }
  pieces.push_back(text);
  return pieces;
}

inline std::vector<std::string_view> items_of(std::string_view list, char separator) {
  return list.empty() ? std::vector<std::string_view>{} : split(list, separator);
}

inline int64_t integer_in(std::string_view text, int64_t least, int64_t most) {
  int64_t value = 0;
  auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || value < least || value > most) {
    throw std::invalid_argument("'" + std::string(text) + "' is not an integer from " +
                                std::to_string(least) + " to " + std::to_string(most));
  }
  return value;
}

}  // namespace trt_fuse
