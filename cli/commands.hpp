#pragma once

#include <optional>
#include <spillway/pipeline.hpp>
#include <string>

#include "runtime/pipeline/planner.hpp"

namespace spillway::cli {

inline constexpr int exit_done = 0;
inline constexpr int exit_failed = 1;
inline constexpr int exit_refused = 2;
/// Plus the signal's number.
inline constexpr int exit_interrupted = 128;

struct run_flags {
  std::string out;
  int nodes = 1;
  /// For each node. 0 divides the host's.
  int cores = 0;
  /// What stages may allocate on each device, as it was typed.
  std::optional<std::string> memory;
  overrides changes;
  bool resume = false;
  /// As it was typed.
  std::optional<std::string> node_timeout;
};

/// For a command whose whole result is what it prints. Returns the exit status.
int print_result(std::string_view text);

// Each returns the exit status, or throws pipeline_error.
int run_pipeline(const pipeline& stages, const run_flags& flags);
int check_pipeline(const pipeline& stages, const run_flags& flags);
int show_status(const std::string& folder, bool as_json);
int list_devices(bool as_json);

}  // namespace spillway::cli
