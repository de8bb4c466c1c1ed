#include "runtime/observation/run_history.hpp"

#include <algorithm>

namespace spillway {
namespace {

void share_out(std::uint64_t total, std::vector<node_progress>& nodes, stage_id id,
               std::uint64_t stage_progress::* counter) {
  double reported = 0;
  for (const node_progress& node : nodes) {
    reported += static_cast<double>(node.stages[id].*counter);
  }
  std::uint64_t left = total;
  for (node_progress& node : nodes) {
    std::uint64_t& count = node.stages[id].*counter;
    const double fraction = static_cast<double>(count) / std::max(reported, 1.0);
    count = std::min(left, static_cast<std::uint64_t>(static_cast<double>(total) * fraction));
    left -= count;
  }
  std::ranges::max_element(
      nodes, {},
      [&](const node_progress& node) {
        return node.stages[id].*counter;
      })->stages[id].*
      counter += left;
}

}  // namespace

void keep_only_committed(std::vector<node_progress>& nodes, const std::vector<work_counts>& before,
                         const std::vector<work_counts>& after) {
  nodes.resize(std::max<std::size_t>(nodes.size(), 1));
  for (node_progress& node : nodes) {
    node.stages.resize(after.size());
  }
  for (stage_id id = 0; id < after.size(); ++id) {
    share_out(after[id].completed - before[id].completed, nodes, id, &stage_progress::completed);
    share_out(after[id].emitted - before[id].emitted, nodes, id, &stage_progress::emitted);
    share_out(after[id].failed - before[id].failed, nodes, id, &stage_progress::failed);
    share_out(after[id].dropped - before[id].dropped, nodes, id, &stage_progress::dropped);
  }
}

}  // namespace spillway
