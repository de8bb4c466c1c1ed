#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/observation/node_progress.hpp"
#include "runtime/pipeline/plan.hpp"

namespace spillway {

struct bottleneck {
  stage_id stage = 0;
  /// What limited it, and what would help.
  std::string reason;
};

struct device_counts {
  int cores = 0;
  int gpus = 0;
};

/// `totals` is by stage, over all nodes. Nothing if no task ran.
std::optional<bottleneck> find_bottleneck(const plan& planned,
                                          const std::vector<stage_progress>& totals,
                                          device_counts devices, duration span);

}  // namespace spillway
