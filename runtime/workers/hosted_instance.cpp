#include "runtime/workers/hosted_instance.hpp"

#include "runtime/execution/generator_access.hpp"
#include "runtime/execution/question_log.hpp"
#include "runtime/execution/restoring.hpp"
#include "runtime/workers/protocol.hpp"

namespace spillway::workers {
namespace {
using detail::generator_access;

const batch empty_batch;

}  // namespace

message::done hosted_instance::call(const message::instance_call& request, attachments& received,
                                    attachments& beside) {
  for (const std::uint64_t number : request.abandoned) {
    works_.erase(number);
  }
  context_.begin_call(request, empty_batch);
  exchange own{request, received, beside};
  std::visit([&](const auto& method) { run(method, own); }, request.method);
  if (ended_ && generator_access::coroutine_of(works_[*ended_].rest)) {
    own.done.is_pending = true;
    ended_.reset();
  }
  return std::move(own.done);
}

void hosted_instance::drop_ended_work() {
  if (ended_) {
    works_.erase(*std::exchange(ended_, {}));
  }
}

hosted_instance::work& hosted_instance::enter_work(const message::instance_call& request) {
  ended_ = request.work;
  work& own = works_[request.work];
  context_.begin_call(request, own.inputs);
  return own;
}

void hosted_instance::run(const message::start& /*method*/, exchange& /*call*/) {
  stage_ = commons_.make();
  stage_->start(context_);
}

void hosted_instance::run(const message::save& /*method*/, exchange& call) {
  lineage_index no_parents;
  borrower::describe(stage_->save(context_), call.beside, empty_batch, no_parents);
}

void hosted_instance::run(const message::restore& /*method*/, exchange& call) {
  restore_stage(*stage_, commons_.node.loans().accept_task(call.received), context_);
}

void hosted_instance::run(const message::produce& /*method*/, exchange& call) {
  work& own = enter_work(call.request);
  own.rest = stage_->produce(context_);
}

void hosted_instance::run(const message::finish& /*method*/, exchange& call) {
  work& own = enter_work(call.request);
  own.rest = stage_->finish(context_);
}

void hosted_instance::run(const message::on_timer& method, exchange& call) {
  work& own = enter_work(call.request);
  own.timer = method.name;
  own.rest = stage_->on_timer(own.timer, context_);
}

void hosted_instance::run(const message::step& method, exchange& call) {
  work& own = enter_work(call.request);
  for (std::size_t left = method.inputs; left > 0; --left) {
    own.inputs.push_back(commons_.node.loans().accept_task(call.received));
  }
  if (method.is_run) {
    step_each(own.inputs, call.done);
    return;
  }
  if (method.overlaps) {
    context_.hold_outputs();
  }
  own.rest = stage_->step(own.inputs, context_);
  if (commons_.may_hide_state) {
    counters_.look_at(*stage_);
  }
  if (!generator_access::coroutine_of(own.rest) && context_.complete_after_work()) {
    call.done.is_in_flight = true;
  } else {
    context_.release_outputs();
  }
}

void hosted_instance::step_each(const batch& inputs, message::done& done) {
  constexpr std::size_t most_bytes = std::size_t{1} << 20;
  const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  std::size_t& completed = done.completed;
  try {
    do {
      context_.give_outputs_to(&inputs[completed]);
      stage_->step({inputs[completed]}, context_);
    } while (++completed < inputs.size() && context_.emitted_bytes() < most_bytes &&
             std::chrono::steady_clock::now() < until);
  } catch (...) {
    done.failure = describe_current_exception();
  }
}

detail::answer hosted_instance::accept(const message::answer& given, exchange& call) {
  detail::answer whole{.failure = given.failure, .blames_input = given.blames_input};
  while (whole.outputs.size() < given.outputs) {
    whole.outputs.push_back(commons_.node.loans().accept_task(call.received));
  }
  return whole;
}

void hosted_instance::run(const message::answer& method, exchange& call) {
  dynamic_cast<takes_answers&>(*stage_).hear_answer(method.number, accept(method, call), context_);
}

void hosted_instance::run(const message::resume& method, exchange& call) {
  work& own = enter_work(call.request);
  const auto coroutine = generator_access::coroutine_of(own.rest);
  generator::promise_type& promise = coroutine.promise();
  if (method.answered) {
    promise.answered = accept(*method.answered, call);
  }
  coroutine.resume();
  if (promise.failure) {
    std::rethrow_exception(promise.failure);
  }
  if (coroutine.done()) {
    own.rest = {};
  } else if (task* const output = std::get_if<task>(&promise.yielded)) {
    context_.emit(std::move(*output));
  } else if (const wait_until* const pause = std::get_if<wait_until>(&promise.yielded)) {
    call.done.waits.until = pause->time;
  } else if (auto* const asked = std::get_if<detail::question>(&promise.yielded)) {
    lineage_index no_parents;
    borrower::describe(asked->asked, call.beside, empty_batch, no_parents);
    call.done.waits.asks = asked->stage;
  } else {
    call.done.waits.awaits_version = std::holds_alternative<next_version>(promise.yielded);
  }
}

}  // namespace spillway::workers
