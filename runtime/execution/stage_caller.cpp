#include "runtime/execution/stage_caller.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/data/block.hpp"
#include "runtime/data/tensor_body.hpp"
#include "runtime/execution/served_requests.hpp"
#include "runtime/execution/step_errors.hpp"
#include "runtime/memory/memory_account.hpp"
#include "runtime/memory/node_memory.hpp"
#include "runtime/memory/storage.hpp"

namespace spillway {
namespace {

/// Each caller numbers its deferred steps in a range of its own, since a key's may come from any.
constexpr int deferral_bits = 44;

}  // namespace

stage_caller::stage_caller(const plan& planned, stage_id stage, int rank, std::size_t number,
                           std::shared_ptr<gpu::open_device> device, node_memory& memory,
                           output_router& router)
    : plan_(planned),
      id_(stage),
      planned_(planned.stages[stage]),
      rank_(rank),
      device_(std::move(device)),
      memory_(memory.admit(stage, device_)),
      router_(router),
      questions_(planned, stage, rank, *this),
      next_deferral_((std::uint64_t{number} << deferral_bits) + 1) {}

void stage_caller::join(transport::switchboard& board,
                        transport::host_collectives::membership own) {
  own.on_waiting = [this](bool waiting) { lane_->await_replicas(waiting); };
  link_ = replica_link(board, std::move(own), device_->description());
}

void stage_caller::begin(lane_services& lane, const step_batch& work) {
  lane_ = &lane;
  width_ = work.width;
  block_rows_ = work.block_rows;
  is_draining_ = work.is_draining;
  actor_ = nullptr;
}

void stage_caller::enter(actor_cell& cell, const step_batch& work) {
  if (!cell.actor) {
    cell.actor = std::make_shared<stage_actor>(
        actor_address{id_, work.device, work.instance, planned_.key ? cell.name : ""});
  }
  cell_ = &cell;
  actor_ = cell.actor.get();
  actor_->caller_ = this;
}

void stage_caller::adopt(const std::shared_ptr<stage_actor>& kept) {
  if (kept->memory_) {
    memory_->leave();
    memory_ = kept->memory_;
    memory_account::current() = memory_.get();
    memory_->enter();
  }
  kept->succeed(*actor_);
  actor_ = kept.get();
  cell_->actor = kept;
}

void stage_caller::resume() {
  call_frame& frame = *actor_->frame_;
  if (const run_time due = std::exchange(frame.resume_at, {}); due != run_time()) {
    router_.set_due(due <= lane_->now() ? std::optional(due) : std::nullopt);
  }
  frame.awaits_version = false;
  const auto coroutine = detail::generator_access::coroutine_of(frame.work);
  coroutine.resume();
  generator::promise_type& promise = coroutine.promise();
  if (promise.failure) {
    std::rethrow_exception(promise.failure);
  }
  if (coroutine.done()) {
    frame.work = {};
  } else if (task* output = std::get_if<task>(&promise.yielded)) {
    emit({}, std::move(*output));
  } else if (const wait_until* pause = std::get_if<wait_until>(&promise.yielded);
             pause != nullptr && !router_.is_replaying()) {
    frame.resume_at = std::clamp(pause->time, run_time(1), never - run_time(1));
  } else if (std::holds_alternative<next_version>(promise.yielded) && !router_.is_replaying()) {
    if (frame.leaders.empty() || planned_.replicated) {
      throw std::logic_error("it waits for a version, which takes `follows` and no `replicas`");
    }
    frame.awaits_version = true;
    frame.resume_at = never;
  } else if (auto* const asked = std::get_if<detail::question>(&promise.yielded)) {
    if (frame.call != stage_call::step || frame.deferral != 0) {
      throw std::logic_error("ask() is for a step that has not called defer()");
    }
    questions_.ask({asked->stage, std::move(asked->asked)}, {frame.awaited_as = next_deferral()});
  }
}

void stage_caller::emit(std::string_view output_name, task output) {
  const auto found = std::ranges::find(planned_.outputs, output_name, &planned_output::name);
  if (found == planned_.outputs.end()) {
    if (planned_.gets_blocks &&
        (output_name == remainder_output || output_name == skipped_output)) {
      emitted_.emplace_back(output_name == skipped_output ? skipped_row : remainder,
                            std::move(output));
      return;
    }
    throw std::invalid_argument(fmt::format(
        R"(it emitted on "{}", which its traits do not list as an output)", output_name));
  }
  if (planned_.gets_blocks && !planned_.sends_blocks && head_of(output) &&
      !found->consumers.empty()) {
    throw batch_mistake("it emitted a block, which only a Python stage can pass on");
  }
  if (planned_.reply) {
    check_served_output(plan_, planned_, frame().inputs.tasks, *found, output);
  }
  // An input that is passed on as it came has been marked by its sender.
  if (const batch& inputs = actor_->frame_->inputs.tasks;
      inputs.empty() || !detail::task_access::share_content(output, inputs.front())) {
    for (const auto& [name, value] : output.tensors()) {
      if (storage* const stored = detail::tensor_access::body_of(value).stored) {
        stored->mark_emitted();
      }
    }
  }
  emitted_.emplace_back(found - planned_.outputs.begin(), std::move(output));
}

}  // namespace spillway
