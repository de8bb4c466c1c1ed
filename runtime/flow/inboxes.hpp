#pragma once

#include <memory>

#include "runtime/flow/inbox.hpp"

// The ways of delivery. Each is a class that only its own file knows.
namespace spillway {

/// Gives the stage its chain of inboxes. `restored` may be null.
void make_inboxes(task_router& router, stage_flow& stage, const restore_point* restored,
                  const open_work& open);

/// Restores the order of each source, from these fronts on.
std::unique_ptr<inbox> make_ordered_inbox(task_router& router, stage_flow& stage, inbox& next,
                                          std::vector<order_front> fronts);
/// Passes on whole groups.
std::unique_ptr<inbox> make_gathered_inbox(task_router& router, stage_flow& stage, inbox& next);
/// Passes on what is committed.
std::unique_ptr<inbox> make_committed_inbox(task_router& router, stage_flow& stage, inbox& next);

/// Any instance takes any task.
std::unique_ptr<instance_inbox> make_plain_inbox(task_router& router, stage_flow& stage);
/// Each key has an instance of its own.
std::unique_ptr<instance_inbox> make_keyed_inbox(task_router& router, stage_flow& stage);
/// Every replica takes a part of each round.
std::unique_ptr<instance_inbox> make_replicated_inbox(task_router& router, stage_flow& stage);
/// There is no input, and the instance is called whenever its outputs have room.
std::unique_ptr<instance_inbox> make_source_inbox(task_router& router, stage_flow& stage);
/// Tasks enter a loop as its `max_lag` allows.
std::unique_ptr<instance_inbox> make_gate_inbox(task_router& router, stage_flow& stage);

}  // namespace spillway
