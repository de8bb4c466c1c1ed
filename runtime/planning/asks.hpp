#pragma once

#include <vector>

#include "runtime/model/stage_entry.hpp"

namespace spillway {

/// For connected stages: refuses questions that could go unanswered or be counted twice, and marks
/// the stages that have effects.
void check_asks(std::vector<stage_entry>& stages);

}  // namespace spillway
