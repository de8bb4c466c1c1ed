#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace spillway {

/// What placement needs to know of a stage.
struct placement_request {
  /// The ranks that it may use, over which its share is counted.
  std::vector<int> allowed;
  /// Those of them that could host it. Never empty.
  std::vector<int> candidates;
  /// How many nodes may host it.
  std::size_t most_hosts = 1;
  bool takes_partition = true;
  std::optional<double> share = {};
};

struct placement {
  /// Ascending.
  std::vector<int> hosts;
  /// Cores, by rank.
  std::vector<double> guaranteed;
};

/// Chooses each stage's nodes and divides every node's cores among its stages. Pure. The shares of
/// the stages that are allowed on a node must not add up to more than 1.
std::vector<placement> place_stages(const std::vector<placement_request>& requests,
                                    const std::vector<int>& cores);

}  // namespace spillway
