#pragma once

#include <cstddef>
#include <cstdint>
#include <spillway/task.hpp>
#include <vector>

#include "runtime/data/time.hpp"
#include "runtime/pipeline/plan.hpp"

namespace spillway {

/// A task's part in a group that a stage gathers. A step splits its input's token among its
/// outputs at random, so that the tokens of a group always sum to zero: the group is whole exactly
/// when what has reached the gathering stage does too, wherever its tasks ran or were dropped.
struct group_mark {
  stage_id gatherer = 0;
  std::uint64_t group = 0;
  std::uint64_t token = 0;
};

/// A task on its way to one stage.
struct parcel {
  task item;
  std::size_t bytes = 0;
  std::vector<group_mark> marks;
  /// When it joined the queue on this node.
  run_time queued_at{};
};

}  // namespace spillway
