#include "deploy/core_assignment.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <spillway/error.hpp>
#include <utility>

namespace spillway::deploy {

cluster_shape core_assignment::shape() const {
  cluster_shape cluster;
  for (const std::vector<int>& cores : by_rank) {
    cluster.cores.push_back(static_cast<int>(cores.size()));
  }
  cluster.host_memory_bytes = host_memory_bytes / by_rank.size();
  return cluster;
}

void core_assignment::deal_again(const std::vector<int>& counts) {
  std::vector<int> in_order;
  for (const std::vector<int>& cores : std::exchange(by_rank, {})) {
    in_order.insert(in_order.end(), cores.begin(), cores.end());
  }
  auto next = in_order.begin();
  for (const int count : counts) {
    by_rank.emplace_back(next, next + count);
    next += count;
  }
  distinct = std::min(distinct, static_cast<int>(next - in_order.begin()));
}

void deal_gpus(cluster_shape& cluster) {
  const std::size_t nodes = cluster.cores.size();
  gpu::gpu_survey survey = gpu::find_gpus();
  cluster.why_no_gpu = std::move(survey.why_none);
  cluster.gpus.resize(nodes);
  // Neighbours stay together, since they are the likeliest to share a fast link.
  for (std::size_t rank = 0, dealt = 0; rank < nodes; ++rank) {
    const std::size_t nodes_left = nodes - rank;
    for (std::size_t part = (survey.gpus.size() - dealt + nodes_left - 1) / nodes_left; part > 0;
         --part) {
      cluster.gpus[rank].push_back(survey.gpus[dealt++]);
    }
  }
}

core_assignment assign_cores(const gpu::device& host, int nodes, int cores_per_node) {
  if (nodes < 1 || nodes > max_local_nodes) {
    throw pipeline_error(fmt::format("a host runs 1 to {} nodes, not {}", max_local_nodes, nodes));
  }
  if (cores_per_node < 0 || cores_per_node > max_cores_per_node) {
    throw pipeline_error(
        fmt::format("a node has 1 to {} cores, not {}", max_cores_per_node, cores_per_node));
  }
  const std::vector<int>& available = host.partitions;
  const auto present = static_cast<int>(available.size());
  core_assignment assigned{.host_memory_bytes = host.memory_bytes};
  int dealt = 0;
  for (int rank = 0; rank < nodes; ++rank) {
    const int fair_part = std::max(1, present / nodes + (rank < present % nodes ? 1 : 0));
    std::vector<int>& cores = assigned.by_rank.emplace_back();
    while (std::ssize(cores) < (cores_per_node > 0 ? cores_per_node : fair_part)) {
      cores.push_back(available[dealt++ % present]);
    }
  }
  assigned.distinct = std::min(dealt, present);
  if (dealt > present) {
    assigned.warning = fmt::format(
        "warning: the run asks for {} cores and may use {}, so they are shared, and shares and "
        "deadlines may not hold",
        dealt, present);
  }
  return assigned;
}

}  // namespace spillway::deploy
