#pragma once

#include <unordered_map>
#include <vector>

#include "runtime/flow/task_router.hpp"

namespace spillway {

/// Fills the step batches that go to lanes, and takes in what they have done. In between it knows
/// which tasks the stages without state have in their steps, so that a commit need not wait for
/// those.
class step_batch_tracker {
 public:
  /// Both must outlive it.
  step_batch_tracker(task_router& router, node_progress& progress)
      : router_(router), progress_(progress), in_steps_(router.stages().size()) {}

  void begin(stage_flow& stage, next_call chosen, step_batch& work);
  /// Under the step batch's lock: takes in what it has done so far, and takes back what it has not
  /// begun.
  void recall(step_batch& work);
  /// The same for a step batch that has ended. `forget` is to follow.
  void take_in_all(step_batch& work);
  void forget(step_batch& work);

  /// For a stage that `passes_steps`: closes its gate, and records the inputs of its steps as open.
  /// Whatever those steps emit from now on is of the next epoch. False if that cannot be yet.
  bool try_to_close(stage_flow& stage);

 private:
  struct unfinished_input {
    /// Rises with the time of its first step.
    std::uint64_t number = 0;
    input_note note;
  };
  struct tasks_in_steps {
    /// In the order in which they began.
    std::vector<step_batch*> running;
    /// The inputs that have outlasted a step, by their lineages.
    std::unordered_map<const void*, unfinished_input> unfinished;
    std::uint64_t numbered = 0;
  };

  void size_step_batch(const stage_flow& stage, step_batch& work) const;
  void check_lag(stage_flow& leader, step_batch& work);
  void take_notes(step_batch& work);
  void take_back(step_batch& work, bool ended);
  void put_back(const step_batch& work, actor_cell& cell, task_envelope returned);
  void end_turn(const step_batch& work, step_batch::turn& ended);
  void absorb(step_batch& work);
  void deliver(stage_flow& stage, step_batch_results& results);
  void note_for_commit(stage_flow& stage, step_batch_results& results);
  void count_progress(const stage_flow& stage, step_batch& work);

  task_router& router_;
  node_progress& progress_;
  /// By stage.
  std::vector<tasks_in_steps> in_steps_;
};

}  // namespace spillway
