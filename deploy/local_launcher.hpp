#pragma once

#include <nlohmann/json.hpp>

#include "deploy/core_assignment.hpp"
#include "deploy/launch_observer.hpp"
#include "deploy/run_folder.hpp"
#include "runtime/pipeline/plan.hpp"

namespace spillway::deploy {

struct run_outcome {
  /// As written to `report.json`.
  json report;
  /// The signal that ended the run, or 0 if it completed or failed by itself.
  int signal = 0;
};

/// Runs each node in a fork of this process, which should have no other thread, and returns when
/// all have gone. The first SIGINT, SIGTERM or SIGHUP drains the run, and a second stops it.
run_outcome launch_locally(const plan& planned, const core_assignment& cores,
                           const run_folder& folder, launch_observer& observer);

}  // namespace spillway::deploy
