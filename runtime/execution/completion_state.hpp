#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <spillway/completion.hpp>
#include <spillway/question.hpp>

#include "runtime/flow/actor_cell.hpp"

namespace spillway::detail {

/// What the copies of one completion share.
class completion_state {
 public:
  using receiver = std::function<void(actor_notice)>;

  /// `deliver` is called from any thread, with `blank` filled in: at the end, and for `pass_on`.
  static completion make(actor_notice blank, receiver deliver);

  /// Ends it with a `suspicion`.
  static void suspect(const completion& rest);
  /// Delivers the outputs so far, while the step goes on.
  static void pass_on(const completion& rest, std::shared_ptr<void> receipt = nullptr);

  /// Has the node ask a stage, and give the answer to the instance under that number.
  static void ask(const completion& rest, question asked, std::uint64_t number);
  /// As `completion::fail`, as if the step had thrown std::invalid_argument.
  static void blame_input(const completion& rest, std::string cause);
  /// By which its node knows the step.
  static std::uint64_t number_of(const completion& rest) { return rest.state_->number_; }

  completion_state(actor_notice blank, receiver deliver)
      : number_(blank.deferral), notice_(std::move(blank)), deliver_(std::move(deliver)) {}
  completion_state(const completion_state&) = delete;
  completion_state& operator=(const completion_state&) = delete;
  ~completion_state();

  void emit(std::string_view output_name, task output);
  void end(std::optional<std::string> failure,
           actor_notice::kind what = actor_notice::kind::ending);

 private:
  const std::uint64_t number_;
  std::mutex mutex_;
  /// Until it is delivered.
  std::optional<actor_notice> notice_;
  receiver deliver_;
};

}  // namespace spillway::detail
