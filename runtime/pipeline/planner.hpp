#pragma once

#include <spillway/pipeline.hpp>
#include <string>
#include <vector>

#include "runtime/pipeline/plan.hpp"

namespace spillway {

/// What a command line changes in a pipeline.
struct overrides {
  /// `--policy`, if not empty.
  std::string policy;
  /// Each `--set KEY=VALUE`, in order.
  std::vector<std::string> settings;
};

/// Checks the pipeline and places it. Throws a pipeline_error that names the file, line and cause.
plan make_plan(const pipeline& stages, const cluster_shape& cluster, const overrides& changes = {});

/// The plan in words, as `spillway check` prints it.
std::string explain(const plan& planned);

}  // namespace spillway
