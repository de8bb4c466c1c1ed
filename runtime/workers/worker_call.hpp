#pragma once

#include <optional>
#include <spillway/context.hpp>

#include "runtime/workers/worker.hpp"

namespace spillway::workers {

/// One call of an instance in a worker. The calling thread serves what the instance asks of its
/// context until the call returns.
class worker_call {
 public:
  struct terms {
    /// For messages: "step".
    std::string_view name;
    /// Null only for a destructor.
    context* ctx = nullptr;
    const batch* inputs = nullptr;
    std::optional<duration> timeout = {};
    /// What it emits has been emitted before.
    bool is_repeat = false;
    /// No other call runs in the worker meanwhile.
    bool is_alone = false;
  };

  worker_call(worker& callee, const terms& own);

  /// Returns the worker's `done`. Throws worker_died, or what the call threw.
  json make(json request, attachments&& beside = {});
  /// What came with the `done`.
  attachments& received() { return received_; }

 private:
  using clock = std::chrono::steady_clock;

  /// For part of a `parallel_for` of `leader`, on any lane.
  worker_call(const worker_call& leader, clock::time_point deadline);

  json converse(json& request, attachments&& beside, bool engages_twin);
  json serve_until_done(channel& link);
  bool take_note(json& note);
  json answer(json& question, attachments& beside);
  void answer_collective(const json& question, attachments& beside);
  void run_loop(const json& question);
  [[nodiscard]] duration time_left() const;
  [[nodiscard]] channel::patience patience() const;
  void raise_error(const json& done);

  worker& worker_;
  terms terms_;
  worker::visit own_visit_;
  const worker::visit* visit_ = &own_visit_;
  clock::time_point deadline_ = clock::time_point::max();
  attachments received_;
  /// Kept until the call is done, since it may be made again if the worker dies.
  std::vector<std::pair<std::string, task>> outputs_;
  /// The first that a note met, which the worker could not be told.
  std::exception_ptr note_error_;
  /// The last that an answer carried, with its text.
  std::exception_ptr answered_error_;
  std::string answered_cause_;
};

}  // namespace spillway::workers
