#pragma once

#include "cli/flags.hpp"

namespace spillway::cli {

/// Adds `completion`, which prints a script for all of `app`'s commands.
void add_completion_command(CLI::App& app, action& chosen);

}  // namespace spillway::cli
