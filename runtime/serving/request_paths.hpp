#pragma once

#include <vector>

#include "runtime/model/plan.hpp"
#include "runtime/model/stage_entry.hpp"
#include "runtime/serving/served_model.hpp"

namespace spillway {

/// Marks the stages that lie between a source of requests and a `reply`, and refuses what would
/// leave a caller without an answer. The entries are connected, and in the plan's order.
void mark_request_paths(std::vector<stage_entry>& entries);

/// One for each `http` or `openai` stage, in the plan's order.
std::vector<served_model> models_of(const plan& planned);

}  // namespace spillway
