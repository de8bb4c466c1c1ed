#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/data/time.hpp"

namespace spillway {

/// The arrival times in a column of a CSV file (the first, if `column` is empty), ascending and
/// never none. Seconds count from 0, and timestamps from the earliest. Throws std::runtime_error,
/// naming the file, row, column and cause.
std::vector<duration> read_trace(const std::filesystem::path& file, const std::string& column);

}  // namespace spillway
