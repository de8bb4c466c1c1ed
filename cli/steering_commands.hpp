#pragma once

#include "cli/flags.hpp"

namespace spillway::cli {

/// `share` and `drain`. The one that is parsed sets `chosen`.
void add_steering_commands(CLI::App& app, action& chosen);

}  // namespace spillway::cli
