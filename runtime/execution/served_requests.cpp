#include "runtime/execution/served_requests.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "runtime/data/lineage.hpp"
#include "runtime/data/request_field.hpp"
#include "runtime/execution/request_inputs.hpp"
#include "runtime/flow/key_name.hpp"

namespace spillway {
namespace {

void check_fields(task& output, const task& input) {
  const json& request = input.field(request_field);
  if (!output.fields().contains(request_field)) {
    output.set_field(request_field, request);
  } else if (!request_number(output) ||
             output.field(request_field).at("model") != request.at("model")) {
    throw std::logic_error(
        R"(the field "request" ties a task to its caller: give the output's another name)");
  }
  if (const auto versions = output.fields().find("versions");
      versions != output.fields().end() && !versions->is_object()) {
    throw std::logic_error(
        R"(the field "versions" says which weights answered: give the output's another name)");
  }
  try {
    detail::task_access::weight_bytes(output);
  } catch (const std::invalid_argument& too_deep) {
    throw std::logic_error(too_deep.what());  // The caller is not to blame.
  }
}

}  // namespace

bool shed_withdrawn(const planned_stage& stage, const caller_states& callers, call_frame& frame,
                    step_inputs& shed) {
  const auto is_withdrawn = [&](const task& input) {
    const auto number = request_behind(input);
    return number && callers.of(*number) == caller_state::has_gone;
  };
  // Replicas must all make the same calls.
  if (frame.call != stage_call::step || stage.replicated ||
      std::ranges::none_of(frame.inputs.tasks, is_withdrawn)) {
    return false;
  }
  if (frame.made || frame.collected) {
    // A generator's inputs must stay where they are, and state must not be left half changed.
    if (stage.kind.is_stateful || stage.asks_for_effects || frame.deferral != 0 ||
        !std::ranges::all_of(frame.inputs.tasks, is_withdrawn)) {
      return false;
    }
    frame.work = {};
    frame.resume_at = {};
    frame.collected.reset();
  }
  step_inputs all = std::exchange(frame.inputs, {});
  const bool goes_whole = stage.gather.has_value();
  for (std::size_t position = 0; position < all.size(); ++position) {
    step_inputs& to = goes_whole || is_withdrawn(all.tasks[position]) ? shed : frame.inputs;
    to.add(std::move(all.tasks[position]), std::move(all.records[position]));
  }
  frame.made = frame.inputs.size() == 0;
  return frame.made;
}

bool is_ahead_of_caller(const caller_states& callers, const call_frame& frame) {
  return frame.is_suspended() &&
         std::ranges::all_of(frame.inputs.tasks,
                             [&](const task& input) {
                               const auto number = request_number(input);
                               return number && callers.of(*number) == caller_state::is_behind;
                             }) &&
         frame.call == stage_call::step;
}

void check_served_output(const plan& planned, const planned_stage& stage, const batch& inputs,
                         const planned_output& way, task& output) {
  using detail::task_access;
  if (inputs.empty()) {
    return;
  }
  auto input = std::ranges::find(inputs, task_access::lineage_of(output), task_access::lineage_of);
  const bool is_fresh = input == inputs.end();
  if (is_fresh) {
    if (stage.batch > 1 && !stage.gather) {
      throw std::logic_error(
          "its batches mix callers' requests, so each output must be made from its input");
    }
    input = inputs.begin();
  }
  if (!request_number(*input)) {
    return;
  }
  if (!task_access::share_content(output, *input)) {
    check_fields(output, *input);
    if (!stage.isolated) {
      note_replaced_inputs(output, *input);
    }
  }
  for (const stage_id consumer : way.consumers) {
    if (const planned_stage& next = planned.stages[consumer];
        next.reply && next.key && !next.gather && !key_name(output, *next.key) &&
        !(is_fresh && key_name(*input, *next.key))) {
      throw std::logic_error(fmt::format(R"(its output has no field "{}", the key of stage "{}")",
                                         *next.key, next.name));
    }
  }
}

void answer_unserved(const planned_stage& stage, const step_inputs& inputs,
                     const std::optional<skip_reason>& skip, step_batch& work) {
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    const task& input = inputs.tasks[position];
    const input_record& record = inputs.records[position];
    const bool is_lost =
        stage.must_pass_on_requests && record.outputs == 0 &&
        (!stage.gather ||
         (position == 0 && std::ranges::all_of(inputs.records, [](const input_record& part) {
            return part.outputs == 0;
          })));
    const bool has_gap = record.in_reply && record.in_reply->from != record.in_reply->to;
    if (!(record.in_reply ? has_gap : skip || is_lost) || !request_number(input)) {
      continue;
    }
    // A stage may well pass over a piece.
    task rest =
        skip ? failure_of_request(input, skip->blames_input ? 400 : 500, skip->in_words(stage.name))
        : record.in_reply
            ? gap_in_reply(input, *record.in_reply)
            : failure_of_request(input, 500,
                                 fmt::format(R"(stage "{}" emitted nothing for it)", stage.name));
    if (skip && record.in_reply) {
      set_reply_span(rest, *record.in_reply);
    }
    const std::size_t bytes = detail::task_access::weight_bytes(rest);
    work.results.deliveries.emplace_back(
        *stage.reply, task_envelope{.item = std::move(rest),
                                    .bytes = bytes,
                                    .epoch = stage.kind.is_stateful ? work.epoch() : record.epoch});
  }
}

}  // namespace spillway
