#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/flow/parcel.hpp"
#include "runtime/recovery/checkpoint.hpp"

namespace spillway {

/// A lane keeps to one stage for about this long, so that cheap steps share the cost of a decision.
inline constexpr duration stint_length = std::chrono::microseconds(200);

/// What a stint has yielded so far.
struct stint_results {
  std::vector<std::pair<stage_id, parcel>> deliveries;
  /// For followers, each with its position among the stage's outputs.
  std::vector<std::pair<std::size_t, task>> publications;
  std::vector<group_mark> spent_marks;
  /// One for each task completed.
  std::vector<duration> latencies;
  std::size_t emitted = 0;
};

/// Consecutive steps of one instance, handed to a lane in one go.
struct stint {
  enum class call { start, produce, step, resume, finish };

  stage_id stage = 0;
  device_id device = host_device_id;
  /// Among the stage's instances on that device.
  std::size_t instance = 0;
  call begins_with = call::start;
  /// In the order of the stage's `follows`.
  std::vector<versioned_task> leaders;
  /// The inputs that one step takes at most.
  std::size_t batch = 1;
  int width = 1;
  /// It ends once it has taken this many steps, or emitted this much.
  std::size_t most_steps = 1;
  std::size_t room_tasks = 1;
  std::size_t room_bytes = 1;
  /// The inputs beyond the first step's. They may come back, so their room in the queue is kept.
  std::size_t extra_tasks = 0;
  std::size_t extra_bytes = 0;

  /// Guards the next four while a lane has the stint. If one step turns out to be long, the node
  /// takes back what is done and what is not begun; it only ever tries this lock.
  std::mutex recall_mutex;
  std::vector<parcel> inputs;
  std::size_t inputs_taken = 0;
  stint_results results;
  bool recalled = false;

  /// How it ended.
  struct ending {
    std::size_t steps = 0;
    std::size_t completed = 0;
    /// The tasks of each try that ran out of memory and was made again.
    std::size_t retried = 0;
    /// Set if a generator is left to resume, at this time or later.
    std::optional<run_time> resume_at;
    std::optional<std::string> failure;
    std::size_t failed_tasks = 0;
    run_time began{};
    run_time ended{};
    /// Device time.
    duration busy{};
  } outcome;
};

}  // namespace spillway
