#include "runtime/workers/stage_proxy.hpp"

#include "runtime/execution/lives_in_worker.hpp"
#include "runtime/execution/question_log.hpp"
#include "runtime/execution/restoring.hpp"
#include "runtime/execution/run_of_steps.hpp"
#include "runtime/execution/step_errors.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/memory/memory_account.hpp"
#include "runtime/workers/protocol.hpp"
#include "runtime/workers/worker_call.hpp"

namespace spillway::workers {
namespace {

/// An instance in one worker.
struct placement {
  std::shared_ptr<worker> host;
  std::uint64_t number = 0;
  /// Generators that the node has let go of, for the worker to destroy at the next call.
  std::vector<std::uint64_t> abandoned;
};

/// The node's hold on a generator in a worker.
struct remote_work {
  remote_work(std::shared_ptr<placement> in, std::uint64_t own_number)
      : home(std::move(in)), number(own_number) {}
  remote_work(remote_work&&) = default;
  remote_work& operator=(remote_work&&) = delete;
  ~remote_work() {
    if (home) {
      home->abandoned.push_back(number);
    }
  }

  /// Null once it is complete.
  std::shared_ptr<placement> home;
  std::uint64_t number;
};

class stage_proxy final : public detail::any_stage,
                          public takes_runs,
                          public takes_answers,
                          public takes_manifests,
                          public lives_in_worker {
 public:
  stage_proxy(const planned_stage& planned, worker_source& source)
      : planned_(planned), source_(source) {}
  stage_proxy(const stage_proxy&) = delete;
  stage_proxy& operator=(const stage_proxy&) = delete;
  ~stage_proxy() override { vacate(); }

  void start(context& ctx) override { settle({.name = "start", .ctx = &ctx}); }

  generator produce(context& ctx) override {
    return begin({.name = "produce", .ctx = &ctx, .timeout = planned_.timeout},
                 {message::produce{}});
  }

  generator step(const batch& inputs, context& ctx) override {
    if (failure_in_run_) {
      throw_described(*std::exchange(failure_in_run_, {}));
    }
    const bool overlaps = planned_.overlaps_steps && ctx.on_gpu() && !ctx.is_restoring();
    return begin({.name = "step", .ctx = &ctx, .inputs = &inputs, .timeout = planned_.timeout},
                 {message::step{.inputs = inputs.size(), .overlaps = overlaps}});
  }

  progress step_each(const batch& inputs, context& ctx) override {
    message::done done;
    begin({.name = "step", .ctx = &ctx, .inputs = &inputs},
          {message::step{.inputs = inputs.size(), .is_run = true}}, &done);
    if (done.failure) {
      place_->host->flush_output();
      failure_in_run_ = std::move(done.failure);
    }
    return {done.completed, failure_in_run_.has_value()};
  }

  generator on_timer(const std::string& name, context& ctx) override {
    return begin({.name = "on_timer", .ctx = &ctx, .timeout = planned_.timeout},
                 {message::on_timer{name}});
  }

  generator finish(context& ctx) override {
    return begin({.name = "finish", .ctx = &ctx}, {message::finish{}});
  }

  task save(context& ctx) override {
    last_snapshot_.clear();
    worker_call call(*place_->host, {.name = "save", .ctx = &ctx});
    make_or_fail(call, *place_, {message::save{}});
    task state = place_->host->loans().take(call.received(), {}, false);
    if (is_large(state)) {
      last_snapshot_.assign(state.tensors().begin(), state.tensors().end());
    }
    return state;
  }

  void restore(const task& state, context& ctx) override {
    worker_call call(*place_->host, {.name = "restore", .ctx = &ctx});
    attachments beside;
    place_->host->loans().lend(state, beside);
    make_or_fail(call, *place_, {.method = message::restore{}, .is_restoring = true},
                 std::move(beside));
  }

  void hear_answer(std::uint64_t number, const detail::answer& given, context& ctx) override {
    worker_call call(*place_->host, {.name = "step", .ctx = &ctx});
    attachments beside;
    message::answer described = lend(*place_->host, given, beside);
    described.number = number;
    make_or_fail(call, *place_, {std::move(described)}, std::move(beside));
  }

  void end_abandoned_work(context& ctx) override {
    if (!place_ || place_->abandoned.empty() || place_->host->has_ended()) {
      return;
    }
    try {
      worker_call call(*place_->host, {.name = "step", .ctx = &ctx, .timeout = planned_.timeout});
      make(call, *place_, {message::abandon{}});
    } catch (const std::exception&) {
      return;  // No task is to blame, and the next call will find that the worker has ended.
    }
  }

  bool reattach() override {
    failure_in_run_ = {};
    if (!place_ || place_->host->has_ended() || place_->host->is_discarded()) {
      return false;
    }
    governor::lane& lane = *governor::lane::current();
    lane.attach(place_->host->processes());
    lane.detach();
    return true;
  }

  void discard() override {
    if (place_ && !planned_.key) {
      place_->host->discard();
    }
  }

 private:
  static message::answer lend(worker& host, const detail::answer& given, attachments& beside) {
    for (const task& output : given.outputs) {
      host.loans().lend(output, beside);
    }
    return {given.outputs.size(), given.failure, given.blames_input};
  }

  static message::done make(worker_call& call, placement& place, message::instance_call request,
                            attachments&& beside = {}) {
    request.instance = place.number;
    request.abandoned = std::exchange(place.abandoned, {});
    return call.make({std::move(request)}, std::move(beside));
  }

  message::done make_or_fail(worker_call& call, placement& place, message::instance_call request,
                             attachments&& beside = {}) const {
    try {
      return make(call, place, std::move(request), std::move(beside));
    } catch (const worker_died& death) {
      fail(death);
    }
  }

  // Where state is lost, the pool has already said what can mend that.
  [[noreturn]] void fail(const worker_died& death) const {
    if (keeps_state(planned_)) {
      throw instance_lost(death.cause);
    }
    if (death.had_company) {
      throw failure_in_company(death.cause);
    }
    throw std::runtime_error(death.cause);
  }

  /// Makes and starts the instance in a worker.
  void settle(const worker_call::terms& terms) {
    for (std::size_t tries = 0;; ++tries) {
      vacate();
      place_ = std::make_shared<placement>(
          placement{source_.assign(memory_account::current()->device()->description()),
                    source_.next_number()});
      set_needed(true);
      worker_call call(*place_->host, terms);
      try {
        make(call, *place_,
             {.method = message::start{terms.ctx->key(), terms.ctx->replica(), terms.ctx->node()},
              .is_restoring = terms.ctx->is_restoring()});
        return;
      } catch (const worker_died& death) {
        if (keeps_state(planned_) || tries == planned_.retries) {
          throw instance_lost(death.cause);
        }
      }
    }
  }

  // No task is to blame for a stage that cannot start.
  void replace(context& ctx) {
    ++source_.reloading;
    const std::unique_ptr<worker_source, void (*)(worker_source*)> count_down(
        &source_, [](worker_source* source) { --source->reloading; });
    try {
      settle({.name = "start", .ctx = &ctx, .is_repeat = true});
    } catch (const std::exception& error) {
      throw instance_lost("it could not be started again: " + explain(error));
    }
  }

  generator begin(const worker_call::terms& terms, message::instance_call request,
                  message::done* done = nullptr) {
    request.work = source_.next_number();
    request.is_restoring = terms.ctx->is_restoring();
    // The runner tries a step again itself, since it must first find the guilty task.
    const std::size_t retries = terms.inputs != nullptr ? 0 : planned_.retries;
    for (std::size_t deaths = 0, tries = 0;;) {
      try {
        return begin_in_place(terms, request, done);
      } catch (const worker_died& death) {
        tries += ++deaths > 1 || death.had_begun ? 1 : 0;
        if (tries > retries || keeps_state(planned_)) {
          fail(death);
        }
      }
      replace(*terms.ctx);
    }
  }

  generator begin_in_place(const worker_call::terms& terms, message::instance_call request,
                           message::done* done) {
    if (place_->host->has_ended()) {
      throw place_->host->await_end(false);
    }
    attachments beside;
    if (terms.inputs != nullptr) {
      for (const task& input : *terms.inputs) {
        place_->host->loans().lend(input, beside);
      }
    }
    remote_work work(place_, request.work);
    worker_call call(*place_->host, terms);
    message::done reply = make(call, *place_, std::move(request), std::move(beside));
    if (reply.is_pending) {
      return resume(terms, std::move(work));
    }
    if (done != nullptr) {
      *done = std::move(reply);
    }
    end(terms, work);
    return {};
  }

  // What the worker's generator yields for an output has been emitted by then.
  generator resume(worker_call::terms terms, remote_work work) {
    for (std::optional<detail::answer> answered;;) {
      task asked;
      const message::pause waits = resume_once(terms, work, std::exchange(answered, {}), asked);
      if (!work.home) {
        co_return;
      }
      if (waits.asks) {
        question<detail::answer> passed_on{{*waits.asks, std::move(asked)}};
        answered = co_await std::move(passed_on);
      } else if (waits.until) {
        const wait_until pause{*waits.until};
        co_yield pause;
      } else if (waits.awaits_version) {
        const next_version pause;
        co_yield pause;
      } else {
        const next_step pause;
        co_yield pause;
      }
    }
  }

  message::pause resume_once(const worker_call::terms& terms, remote_work& work,
                             const std::optional<detail::answer>& answered, task& asked) {
    worker& host = *work.home->host;
    worker_call call(host, terms);
    attachments beside;
    message::resume method;
    if (answered) {
      method.answered = lend(host, *answered, beside);
    }
    const message::done done = make_or_fail(
        call, *work.home,
        {.method = method, .work = work.number, .is_restoring = terms.ctx->is_restoring()},
        std::move(beside));
    if (done.waits.asks) {
      asked = host.loans().take(call.received(), {}, true);
    }
    if (!done.is_pending) {
      end(terms, work);
    }
    return done.waits;
  }

  void end(const worker_call::terms& terms, remote_work& work) {
    work.home.reset();
    if (terms.name == "finish") {
      set_needed(false);
    }
  }

  void set_needed(bool needed) {
    if (std::exchange(is_needed_, needed) != needed) {
      place_->host->count_instances(needed ? 1 : -1);
    }
  }

  void vacate() noexcept {
    if (!place_) {
      return;
    }
    set_needed(false);
    const std::shared_ptr<placement> left = std::move(place_);
    left->host->keep_waker(left->number, {});
    destroy_instance(*left->host, left->number, planned_.name);
    if (!planned_.key) {
      dismiss(*left->host, planned_.name);
    }
  }

  const planned_stage& planned_;
  worker_source& source_;
  std::shared_ptr<placement> place_;
  bool is_needed_ = false;
  /// Let go just before the next is taken, which then needs no fresh pages.
  std::vector<std::pair<std::string, tensor>> last_snapshot_;
  /// Of the input that the next `step` will have.
  std::optional<message::error> failure_in_run_;
};

}  // namespace

std::unique_ptr<detail::any_stage> make_proxy(const planned_stage& planned, worker_source& source) {
  return std::make_unique<stage_proxy>(planned, source);
}

}  // namespace spillway::workers
