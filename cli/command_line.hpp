#pragma once

namespace spillway::cli {

/// The `spillway` command. Returns its exit status.
int run_command_line(int argc, const char* const* argv);

}  // namespace spillway::cli
