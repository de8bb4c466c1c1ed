#pragma once

#include <vector>

#include "runtime/cluster/peer_message.hpp"

namespace spillway {

/// Why a generation of nodes ended, where a new one might carry on from the last commit.
struct setback {
  node_failure failure;
  /// Ranks of which one must be left out, the likeliest first. Empty if all may start again.
  std::vector<int> suspects = {};
  /// The nodes' last figures, by rank.
  std::vector<node_progress> progress = {};
};

}  // namespace spillway
