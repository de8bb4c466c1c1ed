#pragma once

#include <fmt/format.h>

#include <spillway/task.hpp>
#include <stdexcept>
#include <string_view>

namespace spillway {

inline constexpr std::size_t most_json_bytes = std::size_t{32} << 20;
inline constexpr int deepest_request_nesting = 32;

/// With the cause, in words for the caller.
template <class... Values>
[[noreturn]] void reject(fmt::format_string<Values...> cause, Values&&... values) {
  throw std::invalid_argument(fmt::format(cause, std::forward<Values>(values)...));
}

/// Rejects what is no JSON object, or is beyond the limits. `main_key` is for the message.
json parse_request(std::string_view text, std::string_view main_key);

}  // namespace spillway
