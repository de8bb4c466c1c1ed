#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "runtime/stages/number_cell.hpp"

// The values that the cells of a table stand for.
namespace spillway {

/// A whole number is the first, however it was written.
using cell_number = std::variant<std::int64_t, double>;

/// With no `habit`, only what has a single meaning is read.
std::optional<cell_number> read_number_cell(std::string_view text, std::optional<notation> habit);
std::optional<bool> read_boolean_cell(std::string_view text);

/// Digits that a number would not keep: 007, +4930123456, or more than 63 bits hold.
bool is_identifier(std::string_view text);

}  // namespace spillway
