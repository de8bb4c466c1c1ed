#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/pipeline/plan.hpp"

namespace spillway::deploy {

inline constexpr int max_local_nodes = 64;
inline constexpr int max_cores_per_node = 1024;

/// Which of this host's cores each node gets.
struct core_assignment {
  /// By their numbers in the OS.
  std::vector<std::vector<int>> by_rank;
  /// How many different ones that makes.
  int distinct = 0;
  /// For the user, if there were too few.
  std::optional<std::string> warning;
  std::size_t host_memory_bytes = 0;

  /// With the host's memory, and no GPUs.
  [[nodiscard]] cluster_shape shape() const;
  /// For fewer nodes, with these numbers of cores. They share none that they need not.
  void deal_again(const std::vector<int>& counts);
};

/// Gives each of this host's GPUs to one node, lower ranks first.
void deal_gpus(cluster_shape& cluster);

/// Deals the host's cores out in order, and starts again when they run out. With a `cores_per_node`
/// of 0 they are divided. Throws pipeline_error if a count is beyond its limit.
core_assignment assign_cores(const gpu::device& host, int nodes, int cores_per_node);

}  // namespace spillway::deploy
