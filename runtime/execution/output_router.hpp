#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/lineage.hpp"
#include "runtime/execution/step_inputs.hpp"
#include "runtime/flow/step_batch.hpp"

namespace spillway {

/// Gives what a stage emits its id, inherited fields, version stamps, epoch, group marks and spans,
/// and addresses it to each consumer.
class output_router {
 public:
  /// `number` is among the stage's routers on this node. `restored` may be null.
  output_router(const plan& planned, stage_id stage, int rank, std::size_t number,
                const restore_point* restored);

  /// Gives `inputs`, which is empty, the step batch's next so many.
  void open(step_batch& work, std::size_t count, step_inputs& inputs);
  /// After any step. True if the step batch tracks its inputs, and this was the first step on some:
  /// those that go on are then to be noted.
  static bool end_first_step(step_batch& work);
  /// Tells the flow how an input stands that has outlasted a step.
  static void note(const task& input, input_record& record, step_batch_results& results);
  /// Undoes `open` for the last of `inputs`, which has no outputs.
  static task_envelope give_back_last(step_inputs& inputs);

  /// What a source emits from now on was due at this time, or with none when it is emitted.
  void set_due(std::optional<run_time> due) { due_ = due; }
  /// A source that cannot save is still giving the tasks that were committed before a recovery.
  [[nodiscard]] bool is_replaying() const { return own_outputs_ < replayed_until_; }
  /// For when it has caught up, or has no more. Throws unless it has given those very tasks.
  void expect_whole_replay() const;
  /// A drain ends it, and what `finish` emits is none of those tasks.
  void cut_replay_short() { committed_digest_.reset(); }

  /// Where outputs come from.
  struct origin {
    step_inputs& inputs;
    /// The name of the call, for when it has no inputs.
    const char* call;
    std::uint64_t epoch;
    std::span<const versioned_task> leaders;
    run_time now;
    /// The call has ended, and made no other output.
    bool is_only_output = false;
  };
  /// Returns the output's size in bytes.
  std::size_t route(std::size_t output, task item, const origin& from, step_batch_results& results);
  /// What is left of the last input takes its place, as if it had come so and had no outputs yet.
  static void leave(task rest, step_inputs& inputs, step_batch_results& results);
  /// The inputs will have no more outputs.
  static void close(step_inputs& inputs, step_batch_results& results);

 private:
  /// What an output takes from the input that it comes from.
  struct descent {
    input_record& parent;
    std::uint64_t epoch;
    /// Zero unless it is that input, unchanged.
    std::size_t bytes = 0;
    bool is_question = false;
  };

  static void merge_group(std::span<task_envelope> parts, step_batch_results& results);
  std::size_t route_from_input(std::size_t output, task& item, const origin& from,
                               step_batch_results& results);
  std::size_t send(std::size_t output, task& item, const origin& from, descent of,
                   step_batch_results& results);
  void open_groups(std::vector<group_mark>& marks);
  void adopt(task& item, step_inputs& inputs, step_batch_results& results) const;
  void begin_lineage(task& item, const origin& from, input_record& own,
                     step_batch_results& results);
  /// False unless the output has stated its id.
  bool take_stated_id(task& item, const task& input) const;
  bool extend_lineage(task& item, const task& input);
  void add_to_lineage(task& item, const task& input, std::uint64_t ordinal) const;
  void stamp(task& item, std::span<const versioned_task> leaders) const;
  /// False if the consumer is not to get it.
  bool cut_reply(const origin& from, descent of, stage_id consumer, task& sent);
  void share_out(input_record& from, stage_id consumer, task_envelope& to);
  std::uint64_t random();

  const plan& plan_;
  stage_id id_;
  const planned_stage& stage_;
  const std::string* name_;
  /// The gathering stages whose origin this is.
  std::vector<stage_id> originates_;
  /// These keep apart the ids that no replay would give again.
  std::string generation_name_;
  std::string instance_name_;
  std::uint64_t random_state_;
  /// Trails that inputs have come with, each beside what it becomes here.
  std::vector<std::pair<const detail::trail*, const detail::trail*>> trails_;

  /// Outputs that descend from no input. For a source, this is its position.
  std::uint64_t own_outputs_ = 0;
  std::uint64_t replayed_until_ = 0;
  /// Of a source's tasks so far, and of those up to there.
  std::optional<std::uint64_t> digest_;
  std::optional<std::uint64_t> committed_digest_;
  std::optional<run_time> due_;
};

}  // namespace spillway
