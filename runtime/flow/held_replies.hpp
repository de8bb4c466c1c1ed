#pragma once

#include <map>
#include <vector>

#include "runtime/flow/task_envelope.hpp"
#include "runtime/state/checkpoint.hpp"

namespace spillway {

/// The answers to requests that have changed a stage's state, which wait until that is committed.
/// The commit holds them too: a request that is sent again after a recovery gets its answer from
/// there, and so is not counted twice.
class held_replies {
 public:
  /// It is a `reply` after a stateful stage, in a part that can commit.
  static bool are_needed(const plan& planned, stage_id stage);

  /// `saved` may be null.
  explicit held_replies(const saved_stage* saved);

  void hold(task_envelope answer) { held_.push_back(std::move(answer)); }
  /// Those of `epoch` and before.
  [[nodiscard]] saved_instance save(std::uint64_t epoch) const;
  std::vector<task_envelope> release(std::uint64_t epoch);
  [[nodiscard]] std::size_t size() const { return held_.size(); }

  /// What was committed for it before the last recovery: its answer, or pieces of that.
  [[nodiscard]] batch answers_to(const task& request) const;
  /// A recovery has restored this task, so its request is not to be run from the start.
  void expect_answer_from(const task& restored);
  /// For a request that has come. True if restored tasks will answer it.
  bool is_under_way(const task& request);

 private:
  std::vector<task_envelope> held_;
  /// By the number of the request.
  std::multimap<std::uint64_t, task> restored_;
  /// The requests of restored tasks, each with whether the server has sent it again. Until then
  /// the server would ignore its answer.
  std::map<std::uint64_t, bool> under_way_;
};

}  // namespace spillway
