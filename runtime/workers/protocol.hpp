#pragma once

#include <exception>
#include <functional>
#include <spillway/task.hpp>

#include "runtime/data/tensor_body.hpp"

// What a node and a worker say to each other. Every message is a map whose "is" names it.
//
// On the worker's control channel:
//   to it     `channel`: a descriptor, for which it starts a thread
//   from it   `complete` for a deferred step, `wake`, and `release`
//
// On each other channel, which joins one thread of the node to one of the worker:
//   from it   `hello`, once
//   to it     a call: `start`, `produce`, `step`, `on_timer`, `finish`, `resume`, `save`,
//             `restore`, `destroy`, or `iterate` over part of a `parallel_for`
//   from it   notes: `emit`, `set_timer`, `cancel_timer`, `retire`, `log` and `release`
//             questions: `latest`, `version`, `allocate`, `defer`, `waker`, `output_path`,
//             `parallel_for`, `all_reduce`, `all_gather` and `broadcast`
//   to it     an `answer` to each question, with calls of `iterate` before that of `parallel_for`
//   from it   `done`, which ends the call
//
// An `answer` or a `done` may hold an "error" in place of its result. A `step` with "each" is a
// run: its `done` says how many inputs it "completed", and has the "failure" of the next if that
// threw.
//
// All memory that both know of is the node's, on `loan` to the worker until it says `release`. A
// tensor is a type and a shape, with either bytes beside the message or a place in a loan.
namespace spillway::workers {

/// For the exception that is being handled.
json describe_current_exception();
/// As the nearest type that stages can catch.
[[noreturn]] void throw_described(const json& error);

/// The type and the shape.
json describe_layout(const tensor& of);
/// The same, with the strides, and where its first element lies after `base`.
json describe_view(const tensor& of, const std::byte* base);
/// The tensor in `memory` that either of those described. Throws if it reaches outside.
tensor view_in(const gpu::buffer& memory, const json& described);

/// The fields and the tensors.
json describe_content(const task& of, const std::function<json(const tensor&)>& describe_tensor);
task read_content(json& described, const std::function<tensor(const json&)>& read_tensor);

}  // namespace spillway::workers
