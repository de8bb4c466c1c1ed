#include "runtime/execution/completion_state.hpp"

#include <utility>

namespace spillway {
namespace detail {

completion completion_state::make(actor_notice blank, receiver deliver) {
  return completion(std::make_shared<completion_state>(std::move(blank), std::move(deliver)));
}

completion_state::~completion_state() {
  if (notice_) {
    end("it deferred the step, and let the completion go without calling complete() or fail()");
  }
}

void completion_state::emit(std::string_view output_name, task output) {
  const std::scoped_lock lock(mutex_);
  if (notice_) {
    notice_->outputs.emplace_back(output_name, std::move(output));
  }
}

void completion_state::suspect(const completion& rest) {
  rest.state_->end(std::nullopt, actor_notice::kind::suspicion);
}

void completion_state::pass_on(const completion& rest, std::shared_ptr<void> receipt) {
  completion_state& own = *rest.state_;
  // Under the lock, so that the end cannot overtake it.
  if (const std::scoped_lock lock(own.mutex_); own.notice_) {
    own.deliver_({.to = own.notice_->to,
                  .deferral = own.notice_->deferral,
                  .outputs = std::exchange(own.notice_->outputs, {}),
                  .what = actor_notice::kind::outputs,
                  .receipt = std::move(receipt)});
  }
}

void completion_state::ask(const completion& rest, question asked, std::uint64_t number) {
  completion_state& own = *rest.state_;
  if (const std::scoped_lock lock(own.mutex_); own.notice_) {
    own.deliver_({.to = own.notice_->to,
                  .deferral = own.notice_->deferral,
                  .outputs = {{std::move(asked.stage), std::move(asked.asked)}},
                  .what = actor_notice::kind::question,
                  .question_number = number});
  }
}

void completion_state::blame_input(const completion& rest, std::string cause) {
  completion_state& own = *rest.state_;
  if (const std::scoped_lock lock(own.mutex_); own.notice_) {
    own.notice_->blames_input = true;
  }
  rest.fail(std::move(cause));
}

void completion_state::end(std::optional<std::string> failure, actor_notice::kind what) {
  std::unique_lock lock(mutex_);
  if (std::optional<actor_notice> notice = std::exchange(notice_, std::nullopt)) {
    lock.unlock();
    notice->failure = std::move(failure);
    notice->what = what;
    deliver_(*std::move(notice));
  }
}

}  // namespace detail

void completion::emit(task output) const { emit({}, std::move(output)); }

void completion::emit(std::string_view output_name, task output) const {
  state_->emit(output_name, std::move(output));
}

void completion::complete() const { state_->end(std::nullopt); }

void completion::complete(task output) const {
  emit(std::move(output));
  complete();
}

void completion::fail(std::string cause) const { state_->end(std::move(cause)); }

}  // namespace spillway
