#pragma once

#include <algorithm>
#include <string_view>

// Each of these takes something off the front of `text`.
namespace spillway {

inline constexpr std::string_view digits = "0123456789";

inline bool consume(std::string_view& text, std::string_view prefix) {
  const bool found = text.starts_with(prefix);
  text.remove_prefix(found ? prefix.size() : 0);
  return found;
}

inline void skip(std::string_view& text, std::string_view letters) {
  text.remove_prefix(std::min(text.find_first_not_of(letters), text.size()));
}

inline std::string_view take_digits(std::string_view& text) {
  const std::string_view whole = text;
  skip(text, digits);
  return whole.substr(0, whole.size() - text.size());
}

}  // namespace spillway
