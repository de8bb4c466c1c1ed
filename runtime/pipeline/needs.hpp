#pragma once

#include <vector>

#include "runtime/pipeline/placement.hpp"
#include "runtime/pipeline/stage_entry.hpp"

namespace spillway {

/// Works out where each connected stage could run, and refuses what the cluster can never meet.
std::vector<placement_request> check_needs(const std::vector<stage_entry>& stages,
                                           const cluster_shape& cluster);

}  // namespace spillway
