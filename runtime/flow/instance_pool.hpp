#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "runtime/flow/stint.hpp"

namespace spillway {

/// Where each instance of a stage on one device stands, and what its calls have been costing.
class instance_pool {
 public:
  instance_pool() = default;
  explicit instance_pool(const seat& place)
      : capacity_(place.instances), overflow_(place.overflow) {}

  /// One whose generator can go on.
  [[nodiscard]] std::optional<std::size_t> resumable(run_time now) const;
  /// One that has started and is between tasks.
  [[nodiscard]] std::optional<std::size_t> idle() const;
  [[nodiscard]] bool is_idle(std::size_t number) const;
  /// One whose generator is suspended, for however long, and has not begun to finish.
  [[nodiscard]] std::optional<std::size_t> interruptible() const;
  [[nodiscard]] run_time free_since(std::size_t instance) const {
    return instances_[instance].since;
  }
  /// When the first sleeping generator wakes, after `now`.
  [[nodiscard]] run_time next_wake(run_time now) const;

  [[nodiscard]] std::size_t size() const { return instances_.size(); }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] bool is_overflow() const { return overflow_; }
  [[nodiscard]] std::size_t running() const;
  [[nodiscard]] std::size_t starting() const;
  /// One that was never started counts, unless the stage is sure to start here.
  [[nodiscard]] bool all_finished() const;

  /// Each is zero until it has been measured.
  [[nodiscard]] duration start_cost() const { return start_cost_; }
  [[nodiscard]] duration step_cost() const { return step_cost_; }
  [[nodiscard]] duration task_cost() const { return task_cost_; }

  /// A `start` is for the instance numbered `size()`.
  void begin(const stint& work);
  void end(const stint& work, duration cost);

 private:
  enum class phase { starting, working, finishing, finished };
  struct instance {
    phase at = phase::starting;
    bool running = false;
    std::optional<run_time> resume_at;
    run_time since{};
    /// Spent on the task in hand, over all its steps so far.
    duration task_time{};
  };

  template <class Predicate>
  [[nodiscard]] std::optional<std::size_t> find_free(Predicate wanted) const;

  std::size_t capacity_ = 0;
  bool overflow_ = false;
  std::vector<instance> instances_;
  duration start_cost_{};
  duration step_cost_{};
  duration task_cost_{};
};

}  // namespace spillway
