#pragma once

#include <optional>
#include <string_view>

#include "runtime/data/time.hpp"

namespace spillway {

/// The two habits that give 1,234 and 01/02/2024 different meanings.
enum class notation {
  /// A decimal point, and the month before the day.
  american,
  /// A decimal comma, and the day before the month.
  european,
};

enum class time_kind { seconds, unix_time, date, time_of_day };

struct time_cell {
  time_kind kind;
  /// Since 0, the Unix epoch or midnight.
  duration time;
  /// The other notation is sure to read it the same.
  bool is_universal = false;
};

/// Reads a number of seconds, a Unix time (in s, ms, µs or ns), a date or a time of day.
std::optional<time_cell> read_time_cell(std::string_view text, notation habit);

}  // namespace spillway
