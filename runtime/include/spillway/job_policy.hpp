#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <spillway/detail/policy_type.hpp>
#include <spillway/task.hpp>
#include <string>

namespace spillway {

/// A task with a width of its own, which yields between steps. Moments count from the first job's
/// submission, on the trace's clock, however fast that is replayed.
struct job {
  std::string name;
  std::chrono::nanoseconds submitted{};
  /// The GPUs that it needs at once, or cores in a cluster without GPUs. Below 1, it shares one.
  double width = 1;
  std::optional<std::chrono::nanoseconds> deadline = {};
  /// Its row of the trace, by column.
  json fields = {};

  bool is_running = false;
  std::optional<std::chrono::nanoseconds> first_started = {};
  /// The time for which it has run, times its width.
  double served_seconds = 0;
};

/// The cluster, during one call of `job_policy::admit`.
class job_board {
 public:
  virtual ~job_board() = default;

  [[nodiscard]] virtual std::chrono::nanoseconds now() const = 0;
  /// The devices in all.
  [[nodiscard]] virtual double capacity() const = 0;
  /// Those that run or wait, in order of submission.
  [[nodiscard]] virtual std::span<const job* const> jobs() const = 0;

  /// Gives a waiting job its whole gang of devices. False, with nothing changed, if there is no
  /// room.
  virtual bool start(const job& waiting) = 0;
  /// Takes a running job's devices, from the end of its present step. It keeps its progress.
  virtual void preempt(const job& running) = 0;
  /// Has `admit` called again by this moment. It holds until the next call.
  virtual void wake_at(std::chrono::nanoseconds moment) = 0;
};

/// Admits gangs, for the whole cluster. It is made from a `const options&`, or from nothing.
class job_policy {
 public:
  virtual ~job_policy() = default;
  /// Called when jobs have come or ended, and when it has asked to be: never for a step.
  virtual void admit(job_board& board) = 0;
};

}  // namespace spillway
