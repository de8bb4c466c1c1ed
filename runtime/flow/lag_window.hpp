#pragma once

#include <cstdint>
#include <optional>

namespace spillway {

/// Decides how many tasks may enter a loop, so that what comes of them is at most so many versions
/// old when the leader takes it.
///
/// The gate numbers the tasks that it lets in, and the leader takes their descendants, its inputs,
/// in that order. So an input ages only by the steps for those ahead of it. How many inputs come of
/// one task, and how many versions of one step, is learned as the run goes.
class lag_window {
 public:
  /// `batch` is the inputs of one step. `position` is the gate's: the tasks before it were let in
  /// before a recovery, and may have brought some of their inputs then.
  lag_window(std::uint64_t max_lag, std::uint64_t batch, std::uint64_t resolved,
             std::uint64_t position)
      : max_lag_(max_lag),
        batch_(batch),
        first_new_(position),
        resolved_(resolved),
        granted_(position) {}

  /// An input is ready. It comes of the task at that position, if of any.
  void add_input(std::optional<std::uint64_t> position);
  /// No more inputs will come of the tasks before this position.
  void resolve_until(std::uint64_t position) { resolved_ = position; }
  void end_at(std::uint64_t position) { end_ = position; }

  /// Each with the leader's version at that moment.
  void begin_step(std::uint64_t version) { version_at_step_ = version; }
  void end_step(std::uint64_t inputs, std::uint64_t version);
  /// The leader will never take them.
  void drop(std::uint64_t inputs);

  /// The position before which tasks may enter, given that they will see the leader's present
  /// version. It never falls. Unless the leader `takes_short_batches`, it fills a batch at the risk
  /// of breaking the bound.
  std::uint64_t grant(bool takes_short_batches);
  /// No more inputs can come until the leader has taken those that are ready.
  [[nodiscard]] bool is_stuck() const;
  [[nodiscard]] bool is_empty() const { return pending_ == 0; }
  [[nodiscard]] bool has_begun() const { return granted_ > 0; }

 private:
  [[nodiscard]] std::uint64_t room_for_tasks() const;

  std::uint64_t max_lag_;
  std::uint64_t batch_;
  std::uint64_t first_new_;
  std::uint64_t resolved_;
  std::uint64_t granted_;
  std::optional<std::uint64_t> end_;
  /// The inputs that are ready or in a step.
  std::uint64_t pending_ = 0;

  /// The task that the last input came of, and how many have.
  std::uint64_t counting_ = 0;
  std::uint64_t counted_ = 0;
  /// The most inputs of any one task, and the first task that had any.
  std::uint64_t fan_out_ = 0;
  std::optional<std::uint64_t> first_fruitful_;
  /// The most of any one step. Zero until one on the loop's inputs has ended.
  std::uint64_t versions_a_step_ = 0;
  std::uint64_t version_at_step_ = 0;
};

}  // namespace spillway
