#pragma once

#include <memory>
#include <optional>

#include "runtime/execution/counter_watch.hpp"
#include "runtime/execution/gpu_fault_watch.hpp"
#include "runtime/execution/stage_caller.hpp"
#include "runtime/execution/state_keeper.hpp"
#include "runtime/execution/step_retrier.hpp"

namespace spillway {

/// Runs step batches of one stage: of one instance, or of any key's. All user code runs from here.
class stage_runner {
 public:
  /// `planned` must outlive it. `number` is among the stage's runners on this node, whose pools are
  /// `memory`. `restored` may be null.
  stage_runner(const plan& planned, stage_id stage, int rank, std::size_t number,
               std::shared_ptr<gpu::open_device> device, node_memory& memory,
               const restore_point* restored = nullptr);

  /// Makes it run one of the stage's replicas, before any step. `board` must outlive it.
  void join(transport::switchboard& board, transport::host_collectives::membership own) {
    caller_.join(board, std::move(own));
  }

  /// Takes the step batch's steps, and fills its results and outcome. What they throw, once it has
  /// been tried often enough, is its failure.
  void execute(step_batch& work, lane_services& lane);

 private:
  [[nodiscard]] stage_actor& actor() const { return caller_.actor(); }
  void take_steps(step_batch& work);

  // These are under the step batch's lock, and so run no user code.
  bool prepare_step(step_batch& work);
  call_frame& open_frame(stage_call call, const step_batch& work);
  bool open_turn(step_batch& work, step_batch::turn& turn);
  bool open_inputs(step_batch& work, const step_batch::turn& turn);
  bool open_collected(const step_batch& work, step_batch::turn& turn);
  bool open_answer(const step_batch& work, actor_notice answer);
  call_frame& reopen(std::uint64_t deferral, const step_batch& work);
  std::size_t hand_over(step_batch& work);
  void send_questions(step_batch& work);
  [[nodiscard]] std::uint64_t epoch_of(const input_record& input, const step_batch& work) const;
  void skip_row(task row, step_batch& work);
  void leave(task rest, step_batch& work);
  void count_complete(step_batch& work);
  void close_call(step_batch& work);

  void try_step(step_batch::ending& outcome);
  void step();
  bool attend_to_callers();
  void make_call();
  void collect(actor_notice notice);
  [[nodiscard]] bool may_take_run() const;
  void take_run();
  void note_failure(step_batch::ending& outcome);
  [[nodiscard]] std::string describe_failure(std::string_view cause) const;

  const plan& plan_;
  stage_id id_;
  const planned_stage& planned_;
  int rank_;
  output_router router_;
  stage_caller caller_;
  state_keeper keeper_;
  step_retrier retrier_;
  /// Set for a class that may have state which nothing knows of.
  std::optional<counter_watch> counters_;
  std::unique_ptr<call_frame> spare_frame_;
  bool has_produced_all_ = false;
  /// As the step batch says.
  bool saves_before_finish_ = false;

  // Of the step.
  std::optional<gpu_fault_watch::presence> on_gpu_;
  /// The inputs whose callers have gone.
  step_inputs shed_;
  /// For a deferred step, which its instance is to hear of.
  const question_log::entry* answered_ = nullptr;
};

/// As the stage spells it.
const char* call_name(stage_call call);

}  // namespace spillway
