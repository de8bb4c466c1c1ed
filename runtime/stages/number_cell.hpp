#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace spillway {

/// The two habits that give 1,234 and 01/02/2024 different meanings.
enum class notation {
  /// A decimal point, and the month before the day.
  american,
  /// A decimal comma, and the day before the month.
  european,
};

/// In lower case and trimmed, with the no-break spaces of spreadsheets made plain.
std::string tidied(std::string_view cell);

/// A tidied number as std::from_chars takes it: no thousands marks, and a decimal point. That call
/// may still refuse it.
std::optional<std::string> plain_number(std::string_view text, notation habit);

/// Whether tidied text is one of the usual words for a missing value.
bool is_gap(std::string_view text);

}  // namespace spillway
