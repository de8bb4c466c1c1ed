#pragma once

#include <vector>

#include "runtime/model/stage_entry.hpp"
#include "runtime/planning/description.hpp"

// Followers whose outputs feed their own leaders. All the calls take connected stages.
namespace spillway {

/// Puts a gate before each loop that has a `max_lag`, unless a source can be that. If it returns
/// true, the stages are to be read again.
bool add_lag_gates(detail::description& described, const std::vector<stage_entry>& stages);

/// Sets `loop` and `gates_for`, and what follows from them.
void mark_feedback_loops(std::vector<stage_entry>& stages);

}  // namespace spillway
