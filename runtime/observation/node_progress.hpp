#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/data/time.hpp"
#include "runtime/observation/stage_profile.hpp"

namespace spillway {

/// What one stage has done on one node.
struct stage_progress {
  std::uint64_t completed = 0;
  std::uint64_t failed = 0;
  std::uint64_t retried = 0;
  std::uint64_t emitted = 0;
  std::uint64_t spilled = 0;
  /// Pushed out of a full queue by newer ones.
  std::uint64_t dropped = 0;
  /// Completed after their deadline.
  std::uint64_t late = 0;
  /// Waiting now.
  std::uint64_t queued = 0;
  /// Device time spent in steps.
  duration busy{};
  duration borrowed{};
  /// The part of `busy` spent on a kind of device that the stage does not prefer.
  duration overflowed{};
  /// Time for which steps held a lane, computing or not.
  duration occupied{};
  latency_histogram latency;
  stage_profile profile;
  /// It waits for the first version of something that it follows.
  bool lacks_leader = false;
  /// Why a try last failed, if the run went on.
  std::string last_failure;
};

/// For how long steps have held a device, by the time. A part of the device counts in proportion.
struct device_time {
  tally owned;
  tally borrowed;
};

struct node_progress {
  std::vector<stage_progress> stages;
  run_time first_task = never;
  run_time last_task{};
  /// What its GPUs have used since the run began. Zero if that is not measured.
  double energy_joules = 0;
  /// Every stage has ended here.
  bool finished = false;

  /// Nothing here can move until a message comes.
  bool at_rest = false;
  /// A stage other than a source is in a step, or holds deferred tasks.
  bool under_way = false;
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  /// What each unfinished stage is doing, or waits for.
  std::vector<std::string> waits;
  /// By device, up to that moment.
  std::vector<device_time> devices;
  run_time devices_until{};
};

}  // namespace spillway
