#pragma once

#include <nlohmann/json.hpp>

#include "deploy/invocation.hpp"
#include "deploy/launch_observer.hpp"

namespace spillway::deploy {

struct run_outcome {
  /// As written to `report.json`.
  json report;
  /// The signal that ended the run, or 0 if it completed or failed by itself.
  int signal = 0;
};

/// Runs each node in a fork of this process, which should have no other thread, and returns when
/// the last generation has gone. The first SIGINT, SIGTERM or SIGHUP drains the run, and a second
/// stops it.
run_outcome launch_locally(invocation& run, launch_observer& observer);

}  // namespace spillway::deploy
