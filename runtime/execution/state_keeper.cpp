#include "runtime/execution/state_keeper.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/data/tensor_body.hpp"
#include "runtime/execution/instance_store.hpp"
#include "runtime/execution/restoring.hpp"
#include "runtime/execution/step_errors.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/memory/memory_account.hpp"

namespace spillway {

void state_keeper::start() {
  const saved_instance* const saved = caller_.cell().saved.get();
  const task state = saved != nullptr ? saved->state.value_or(task()) : task();
  if (!take_over(saved != nullptr ? &state : nullptr)) {
    make_stage(saved != nullptr ? &state : nullptr);
    actor().history_ = {};
  }
  actor().history_.has_worked |= saved != nullptr;
  actor().history_.is_as_saved = saved != nullptr;
  actor().memory_ = planned_.key ? nullptr : caller_.shared_memory();
  if (planned_.undoes_failures) {
    // There may be very many keys.
    actor().undo_ = std::make_unique<undo_log>(std::size_t{1} << (planned_.key ? 16 : 24));
  }
  if (saved != nullptr) {
    if (actor().undo_) {
      actor().undo_->rebase(state);
    }
    actor().timers_ = saved->timers;
    caller_.cell().saved.reset();
  }
}

// True if an instance of an earlier generation has become this one. `state` may be null.
bool state_keeper::take_over(const task* state) {
  const std::shared_ptr<stage_actor> kept = caller_.lane().take_started(
      {actor().address_.stage, actor().address_.device, caller_.cell().name});
  bool is_usable = kept && kept->can_become(planned_, state != nullptr);
  // Replicas may call each other as they start or are restored, so either all do that or none.
  if (planned_.replicated && follows_a_generation_) {
    is_usable = caller_.link().all_agree(
        "start", is_usable && (state == nullptr || kept->history_.is_as_saved));
  }
  if (!is_usable) {
    if (kept) {
      kept->discard();
    }
    return false;
  }
  caller_.adopt(kept);
  // A source is saved before it is known whether its epoch will commit.
  if (state == nullptr || (kept->history_.is_as_saved && !planned_.kind.is_source) ||
      restore_in_place(*state)) {
    return true;
  }
  actor().discard();
  actor().stage_.reset();
  actor().timers_.clear();
  return false;
}

// A `restore` that counts on a new instance is found out by what the instance then saves.
bool state_keeper::restore_in_place(const task& state) {
  try {
    actor().restoring_ = true;
    actor().undo_.reset();  // Or the state would be in memory once more.
    restore_stage(*actor().stage_, state, actor());
    actor().restoring_ = false;
    caller_.emitted().clear();
    return is_same_state(take_state(), state, caller_.lane().run_folder());
  } catch (const gpu::device_error&) {
    throw;
  } catch (const std::exception&) {
    return false;
  }
}

void state_keeper::make_stage(const task* state) {
  actor().restoring_ = state != nullptr;
  actor().stage_ = planned_.make();
  actor().stage_->start(actor());
  if (state != nullptr) {
    restore_stage(*actor().stage_, *state, actor());
    actor().restoring_ = false;
    caller_.emitted().clear();
  }
}

void state_keeper::save() {
  task state = actor().undo_ && planned_.kind.is_stateful ? take_state_as_base() : take_state();
  saved_ = saved_instance{caller_.cell().name, std::move(state), actor().timers_};
}

task state_keeper::take_state() {
  const stage_call outer = std::exchange(caller_.frame().call, stage_call::save);
  const std::unique_ptr<call_frame, std::function<void(call_frame*)>> restore_call(
      actor().frame_.get(), [outer](call_frame* frame) { frame->call = outer; });
  const task shared = actor().stage_->save(actor());
  task state = shared;
  // Shared with a checkpoint, a tensor would be copied within the stage's quota when next written.
  for (const auto& [name, value] : shared.tensors()) {
    if (detail::tensor_access::body_of(value).stored != nullptr) {
      state.set_tensor(name, detail::host_copy(detail::tensor_access::body_of(value)));
    }
  }
  return state;
}

// The last goes first, so that the state is never in memory three times.
task state_keeper::take_state_as_base() {
  actor().undo_->rebase({});
  task state = take_state();
  actor().undo_->rebase(state);
  return state;
}

void state_keeper::keep_undo_log() {
  call_frame& frame = caller_.frame();
  undo_log& log = *actor().undo_;
  const bool is_logged = frame.call == stage_call::step || frame.call == stage_call::timer;
  try {
    if (log.is_spoilt) {
      undo();
    } else if (is_logged && !planned_.kind.is_stateful && log.is_full()) {
      log.give_up();
    } else if (is_logged && planned_.kind.is_stateful && actor().deferred_.empty() &&
               (log.is_full() || log.time_for_saving > duration() || !planned_.asks.empty())) {
      const run_time began = caller_.lane().now();
      take_state_as_base();
      log.time_for_saving -= caller_.lane().now() - began;
    }
  } catch (const gpu::device_error&) {
    throw;
  } catch (const std::exception& error) {
    throw instance_lost(fmt::format("its state could not be {}: {}",
                                    log.is_spoilt ? "put back after a failed step" : "saved",
                                    explain(error)));
  }
  if (is_logged) {
    frame.undo_entry = log.add(frame.inputs, frame.timer, frame.leaders);
  }
}

void state_keeper::undo() {
  undo_log& log = *actor().undo_;
  if (planned_.kind.is_stateful && log.entries().size() == 1 && log.base() && is_saved_as_base()) {
    log.rebase(*log.base());
    log.is_spoilt = false;
    return;
  }
  const run_time began = caller_.lane().now();
  const auto timers = actor().timers_;
  const bool was_retiring = actor().retiring_;
  std::unique_ptr<call_frame> failed =
      std::exchange(actor().frame_, std::make_unique<call_frame>());
  try {
    actor().stage_.reset();
    make_stage(log.base() ? &*log.base() : nullptr);
    replay(log);
  } catch (...) {
    actor().frame_ = std::move(failed);
    throw;
  }
  actor().frame_ = std::move(failed);
  actor().timers_ = timers;
  actor().retiring_ = was_retiring;
  caller_.emitted().clear();
  if (planned_.kind.is_stateful && actor().deferred_.empty()) {
    take_state_as_base();
    log.time_for_saving = caller_.lane().now() - began;
  }
  log.is_spoilt = false;
}

bool state_keeper::is_saved_as_base() {
  try {
    return actor().undo_->is_unchanged(take_state(), caller_.lane().run_folder());
  } catch (const gpu::device_error&) {
    throw;
  } catch (const std::exception&) {
    return false;  // The failed step has left it unfit even for that.
  }
}

// What the calls emit has been sent before, and the times that they wait for have passed.
void state_keeper::replay(const undo_log& log) {
  call_frame& frame = caller_.frame();
  for (const undo_log::entry& logged : log.entries()) {
    const auto deferred = std::ranges::find(
        actor().deferred_, logged.number, [](const auto& each) { return each.second.undo_entry; });
    if (!logged.is_complete && deferred == actor().deferred_.end()) {
      continue;
    }
    actor().restoring_ = logged.is_complete;
    const std::span<const task> inputs = log.inputs_of(logged);
    frame.inputs.tasks.assign(inputs.begin(), inputs.end());
    frame.leaders = logged.leaders;
    frame.call = inputs.empty() ? stage_call::timer : stage_call::step;
    caller_.emitted().clear();
    frame.work = inputs.empty() ? actor().stage_->on_timer(logged.timer, actor())
                                : actor().stage_->step(frame.inputs.tasks, actor());
    while (frame.is_suspended()) {
      caller_.resume();
      caller_.emitted().resize(logged.is_complete ? 0 : caller_.emitted().size());
    }
    caller_.lane().stream().finish();
    caller_.memory().end_step();
    if (!logged.is_complete) {
      defer_again(deferred->first);
    }
  }
  actor().restoring_ = false;
}

// The former instance has taken its completion with it, so the repeated call ends the step.
void state_keeper::defer_again(std::uint64_t former) {
  call_frame& frame = caller_.frame();
  if (frame.deferral == 0) {
    const completion rest = actor().defer();
    for (auto& [output, item] : std::exchange(caller_.emitted(), {})) {
      rest.emit(planned_.outputs[output].name, std::move(item));
    }
    rest.complete();
  }
  auto step = actor().deferred_.extract(former);
  step_inputs& inputs = step.mapped().inputs;
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    input_record& record = inputs.records[at];
    record.outputs_sent = std::max(record.outputs_sent, record.outputs);
    record.outputs = std::ranges::count_if(caller_.emitted(), [&](const auto& output) {
      return inputs.size() == 1 || detail::task_access::lineage_of(output.second) ==
                                       detail::task_access::lineage_of(inputs.tasks[at]);
    });
  }
  step.key() = std::exchange(frame.deferral, 0);
  actor().deferred_.insert(std::move(step));
}

}  // namespace spillway
