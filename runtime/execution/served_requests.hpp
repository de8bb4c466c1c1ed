#pragma once

#include "runtime/execution/stage_actor.hpp"
#include "runtime/execution/step_errors.hpp"
#include "runtime/flow/step_batch.hpp"

// What is done around the steps of a stage that serves requests.
namespace spillway {

/// Moves to `shed` the inputs whose callers have gone. True if that leaves no step to take.
bool shed_withdrawn(const planned_stage& stage, const caller_states& callers, call_frame& frame,
                    step_inputs& shed);

/// Whether a suspended generator is to wait, since a caller has not read its outputs.
bool is_ahead_of_caller(const caller_states& callers, const call_frame& frame);

/// Throws, within the step, for an output that would end the run or never be answered.
void check_served_output(const plan& planned, const planned_stage& stage, const batch& inputs,
                         const planned_output& way, task& output);

/// Tells the callers of the inputs that were skipped, that nothing came of, or that no more pieces
/// will.
void answer_unserved(const planned_stage& stage, const step_inputs& inputs,
                     const std::optional<skip_reason>& skip, step_batch& work);

}  // namespace spillway
