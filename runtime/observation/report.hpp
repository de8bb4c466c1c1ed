#pragma once

#include <spillway/task.hpp>
#include <string>
#include <vector>

#include "runtime/observation/node_progress.hpp"
#include "runtime/pipeline/plan.hpp"

namespace spillway {

enum class run_status { running, done, interrupted, failed };

/// The content of `report.json`, as docs/report.md defines it. `nodes` is by rank; a node that has
/// said nothing yet may be missing or have no stages.
json make_report(const plan& planned, const std::vector<node_progress>& nodes, int cores_in_run,
                 run_status status, const std::string& error = {});

}  // namespace spillway
