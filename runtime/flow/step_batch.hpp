#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/quotient.hpp"
#include "runtime/data/question_field.hpp"
#include "runtime/flow/actor_cell.hpp"
#include "runtime/flow/task_envelope.hpp"

namespace spillway {

/// A lane keeps to one stage for about this long, so that cheap steps share the cost of a decision.
inline constexpr duration step_batch_length = std::chrono::microseconds(200);

inline constexpr std::size_t most_steps_in_step_batch = 256;

/// How many things of this cost fit in a step batch.
inline std::size_t per_step_batch(duration cost) {
  return cost == duration::zero() ? 1
                                  : std::clamp<std::size_t>(quotient(step_batch_length, cost), 1,
                                                            most_steps_in_step_batch);
}

/// For outputs that have no input: they join whichever epoch is the newest when the flow gets them.
inline constexpr std::uint64_t newest_epoch = 0;

/// How an input stands that has outlasted a step: that of a generator, or a deferred one.
struct input_note {
  enum class state : std::uint8_t {
    unfinished,
    /// Another step on it might give other outputs, or in another order, so a commit cannot hold
    /// only the first of them. The same holds for a question that has had effects.
    partly_emitted,
    finished,
  };
  task_envelope input;
  state is = state::unfinished;
};

struct addressed_answer {
  return_address to;
  detail::answer content;
};

/// What a step batch has yielded so far.
struct step_batch_results {
  std::vector<std::pair<stage_id, task_envelope>> deliveries;
  /// For followers, each with its position among the stage's outputs.
  std::vector<std::pair<std::size_t, task>> publications;
  std::vector<group_mark> spent_marks;
  std::vector<order_span> gaps;
  std::vector<addressed_answer> answers;
  /// One for each task completed.
  std::vector<duration> latencies;
  std::size_t emitted = 0;
  /// Inputs that were passed over, since their callers have gone.
  std::size_t withdrawn = 0;
  /// Inputs that are complete or skipped, counted by epoch.
  std::vector<std::pair<std::uint64_t, std::size_t>> retired;
  /// The rows of blocks that are complete or skipped, beyond one for each task, by epoch.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> more_rows;
  /// Each with its epoch.
  std::vector<std::pair<std::uint64_t, skipped_task>> skipped;
  /// How many of those are rows of a block that goes on.
  std::size_t skipped_rows = 0;
  /// What a source has said that it has in all.
  std::optional<std::uint64_t> total;
  /// Inputs that did not fit in memory beside the rest of their batch, and what is left of a block.
  std::vector<task_envelope> returned;
  /// If the step batch `tracks_inputs`.
  std::vector<input_note> notes;
  std::vector<saved_instance> saved;
  /// Of an instance that has finished, if the step batch `saves_before_finish`.
  std::optional<saved_instance> final_state;
  bool requests_commit = false;
  /// An output may stand for inputs from both sides of this epoch's end, which so cannot commit.
  std::uint64_t spoilt_epoch = 0;
  /// Of a source: that of all its tasks so far, once it has caught up.
  std::optional<std::uint64_t> replay_digest;

  void retire(std::uint64_t epoch) {
    if (retired.empty() || retired.back().first != epoch) {
      retired.emplace_back(epoch, 0);
    }
    ++retired.back().second;
  }
};

/// Consecutive steps of one stage, handed to a lane in one go.
struct step_batch {
  using call = stage_call;

  /// One instance's part in it.
  struct turn {
    actor_cell* cell = nullptr;
    call what = call::step;
    /// Of outputs that have no input, and of all that a stateful stage emits.
    std::uint64_t epoch = newest_epoch;
    /// Its inputs end here in the step batch's, and begin where the last turn's end.
    std::size_t inputs_end = 0;
    /// For `collect`. The next is at the back.
    std::vector<actor_notice> notices = {};
    bool begun = false;
    /// Unset until it has taken a step.
    std::optional<actor_standing> standing = {};
  };

  stage_id stage = 0;
  device_id device = host_device_id;
  /// Among the stage's instances on that device. With a key, among those that run its instances.
  std::size_t instance = 0;
  call begins_with = call::start;
  /// In the order of the stage's `follows`.
  std::vector<versioned_task> leaders;
  /// A commit may need the inputs of a step that is running, so the lane leaves copies in `inputs`.
  bool tracks_inputs = false;
  /// The inputs that one step takes at most.
  std::size_t batch = 1;
  int width = 1;
  /// The rows that its consumers want in a block. Zero if they want them one by one.
  std::size_t block_rows = 0;
  bool is_draining = false;
  /// So that a run which has ended still has the stage's last state.
  bool saves_before_finish = false;
  /// It ends once it has taken this many steps, or emitted this much.
  std::size_t most_steps = 1;
  std::size_t room_tasks = 1;
  std::size_t room_bytes = 1;
  /// The inputs beyond the first step's. They may come back, so their room in the queue is kept.
  std::size_t extra_tasks = 0;
  std::size_t extra_bytes = 0;
  /// The turns whose instances the flow has back.
  std::size_t turns_settled = 0;

  /// Guards the next seven while a lane has the step batch. If one step turns out to be long, the
  /// node takes back what is done and what is not begun; it only ever tries this lock.
  std::mutex recall_mutex;
  /// Just one, unless the stage has a key.
  std::vector<turn> turns;
  std::size_t present_turn = 0;
  std::vector<task_envelope> inputs;
  std::size_t inputs_taken = 0;
  /// The inputs before this one have had a step, so `results` tells how they stand.
  std::size_t inputs_stepped = 0;
  step_batch_results results;
  bool recalled = false;

  [[nodiscard]] std::uint64_t epoch() const { return turns[present_turn].epoch; }

  /// For a simulation, which takes every step at once: until the step batch is settled, the flow
  /// sees it as not begun.
  void conceal_progress() {
    concealed_inputs = tracks_inputs ? inputs : std::vector<task_envelope>();
  }
  std::optional<std::vector<task_envelope>> concealed_inputs;

  /// What its lane has emitted, by output.
  struct emission {
    std::size_t tasks = 0;
    std::size_t bytes = 0;
  };
  std::vector<emission> emissions;

  /// How it ended.
  struct ending {
    std::size_t steps = 0;
    std::size_t completed = 0;
    /// Counted only where blocks come.
    std::uint64_t rows = 0;
    /// The tasks of each try that failed and was made again.
    std::size_t retried = 0;
    /// The most inputs that fit in memory at once, if that is less than the stage's batch.
    std::optional<std::size_t> batch_limit;
    std::optional<std::string> failure;
    std::size_t failed_tasks = 0;
    /// Of a try that was made again, or of a task that was skipped.
    std::optional<std::string> last_cause;
    run_time began{};
    run_time ended{};
    /// Device time.
    duration busy{};
    /// The part of that in `parallel_for`.
    duration in_loops{};
    /// Its last step was of `finish`.
    bool finishes = false;
  } outcome;
};

}  // namespace spillway
