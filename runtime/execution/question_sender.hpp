#pragma once

#include <optional>
#include <vector>

#include "runtime/execution/question_log.hpp"
#include "runtime/execution/step_errors.hpp"
#include "runtime/flow/step_batch.hpp"

namespace spillway {

class stage_caller;
struct step_inputs;

/// Sends the questions of whichever instance has its turn, and matches the answers to them.
class question_sender {
 public:
  /// All must outlive it.
  question_sender(const plan& planned, stage_id stage, int rank, stage_caller& caller)
      : plan_(planned), id_(stage), rank_(rank), caller_(caller) {}

  /// In a step. Whatever is wrong with the question comes back as its answer.
  void ask(detail::question asked, question_log::listener by);
  /// Adds what has been asked since the last call to the deliveries.
  void hand_over(std::uint64_t epoch, step_batch_results& results);

  /// Logs an answer that has come. Returns its question, if a step waits for that.
  const question_log::entry* take(actor_notice answer);

 private:
  [[nodiscard]] std::optional<stage_id> stage_named(const std::string& name) const;
  [[nodiscard]] std::optional<std::string> why_unanswerable(const detail::question& asked) const;
  void send(stage_id to, task asked, std::uint64_t ticket, std::size_t ordinal);

  const plan& plan_;
  stage_id id_;
  int rank_;
  stage_caller& caller_;
  std::vector<std::pair<stage_id, task>> unsent_;
};

/// Those of the inputs that are questions get what has been emitted for them, or else `failure`.
void answer_questions(const planned_stage& stage, step_inputs& inputs,
                      const std::optional<skip_reason>& failure, step_batch_results& results);

}  // namespace spillway
