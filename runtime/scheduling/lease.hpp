#pragma once

#include <vector>

#include "runtime/data/time.hpp"
#include "runtime/pipeline/plan.hpp"

namespace spillway {

/// Leave for one stage to run on one partition.
struct grant {
  stage_id stage = 0;
  /// Lower goes first. Among equals, the stage whose work has waited longest does.
  int rank = 0;
  /// Beyond the stage's share.
  bool borrowed = false;
  /// Its longer steps run in the background, where others can displace them.
  bool yields = false;
  /// The grant lapses when the stage's owned time on the partition, since the run began, reaches
  /// this. Being a total, it stays right however late the lease is installed.
  duration owned_limit = duration::max();

  bool operator==(const grant&) const = default;
};

/// What a partition's lanes may run, in order of rank, until it is replaced.
using lease = std::vector<grant>;

}  // namespace spillway
