#pragma once

#include "cli/flags.hpp"

namespace spillway::cli {

/// Adds `sim` and `compare`. One that is parsed sets `chosen`.
void add_lab_commands(CLI::App& app, action& chosen);

}  // namespace spillway::cli
