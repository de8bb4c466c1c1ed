#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "runtime/flow/task_line.hpp"

namespace spillway {

/// How far the order of one source has been restored.
struct order_front {
  stage_id source = 0;
  /// The position that the next task descends from.
  std::uint64_t index = 0;
  /// Where its span begins.
  std::uint64_t joint = 0;

  bool operator==(const order_front&) const = default;
};

/// Puts one stage's input back in the order of each source, by following the chain of spans. It
/// refuses nothing, so the task that it waits for can always come in.
class order_buffer {
 public:
  order_buffer(stage_id orderer, std::vector<order_front> fronts)
      : orderer_(orderer), fronts_(std::move(fronts)) {}

  /// A task that descends from no source, such as a timer's, goes after those that came before it.
  void add(task_envelope arrived);
  void add(const order_span& gap);

  /// If set, it sees each task that is released, and the front that stands at it, if any.
  std::function<void(const task_envelope&, const order_front*)> on_release;

  /// What is in order, for the caller to take.
  [[nodiscard]] task_line& released() { return released_; }
  /// What waits for an earlier task.
  [[nodiscard]] queue_size waiting() const { return waiting_; }
  [[nodiscard]] const std::vector<order_front>& fronts() const { return fronts_; }
  /// Those that wait, as they came.
  void visit(const envelope_visitor& see);
  /// Those that no front has reached.
  [[nodiscard]] std::vector<order_span> gaps() const;

 private:
  struct early_task {
    task_envelope content;
    std::uint64_t to;
    std::uint64_t arrival;
  };

  struct gap_end {
    std::uint64_t to = 0;
    /// The last of a source's joints that the gap reaches. Zero if none.
    std::uint64_t source_joint = 0;
  };

  order_front* front_at(std::uint64_t joint);
  void advance(order_front& front, std::uint64_t joint);
  void release(task_envelope waited, const order_front* front);

  stage_id orderer_;
  std::vector<order_front> fronts_;
  /// By where their spans begin.
  std::unordered_map<std::uint64_t, early_task> early_;
  /// Neighbours are merged, so there are never many more than tasks on their way.
  std::unordered_map<std::uint64_t, gap_end> gap_ends_;
  std::unordered_map<std::uint64_t, std::uint64_t> gap_starts_;

  std::uint64_t arrivals_ = 0;
  std::set<std::uint64_t> early_arrivals_;
  std::deque<std::pair<std::uint64_t, task_envelope>> sourceless_;

  queue_size waiting_;
  task_line released_;
};

}  // namespace spillway
