#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/scheduling/lease.hpp"

namespace spillway {

struct stage_load {
  bool finished = false;
  /// It could take a step now, or is in one.
  bool has_work = false;
  /// Zero until measured.
  duration step_cost{};
  /// Partition time since the run began, owned or borrowed.
  duration served{};
};

/// What a policy knows of a device at one moment.
struct device_load {
  run_time now{};
  std::vector<stage_load> stages;
  /// Time used under grants that were not borrowed, by partition and then by stage.
  std::vector<std::vector<duration>> owned;
};

/// How often a node with work consults its policy. An idle node does not.
inline constexpr duration policy_interval = std::chrono::milliseconds(10);

/// Decides who may run where on one device. It has no clock, thread or I/O.
class policy {
 public:
  virtual ~policy() = default;
  /// A lease for each partition.
  virtual std::vector<lease> decide(const device_load& load) = 0;
};

std::vector<std::string> policy_names();

/// The policy that the plan names. `planned` must outlive it.
std::unique_ptr<policy> make_policy(const plan& planned, int rank, device_id device);

}  // namespace spillway
