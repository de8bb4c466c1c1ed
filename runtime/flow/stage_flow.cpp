#include "runtime/flow/stage_flow.hpp"

#include <algorithm>

#include "runtime/base/invariant.hpp"
#include "runtime/data/request_field.hpp"
#include "runtime/model/replica_places.hpp"

namespace spillway {
namespace {

bool has_ended(const restore_point* restored, stage_id id) {
  const saved_stage* saved = saved_for(restored, id);
  return saved != nullptr && saved->finished;
}

// Every node sorts by key for itself, unless the tasks must first meet in one place.
bool sorts_on(const planned_stage& stage, int rank) {
  if (stage.ordered || stage.gather || stage.after_commit) {
    return rank == stage.hosts.front();
  }
  return stage.key || (stage.batch_least > 1 && !takes_rounds(stage) && stage.runs_on(rank));
}

// In each of these, what comes of one task depends on others.
bool takes_epochs_in_order(const planned_stage& stage) {
  return stage.kind.is_stateful || stage.ordered || stage.gather || takes_rounds(stage);
}

// A request that may have changed some state must not be run from its start again.
bool forgets_requests(const plan& whole, stage_id id) {
  const planned_stage& stage = whole.stages[id];
  const std::optional<stage_id> reply = stage.is_reply() ? id : stage.reply;
  return reply && !held_replies::are_needed(whole, *reply);
}

}  // namespace

const saved_stage* saved_for(const restore_point* restored, stage_id id) {
  return restored != nullptr && !restored->stages.empty() ? &restored->stages[id] : nullptr;
}

stage_flow::stage_flow(const plan& whole, stage_id own_id, int rank,
                       commit_group_status& own_commit_group, live_tasks& own_live,
                       const restore_point* restored)
    : id(own_id),
      planned(whole.stages[id]),
      commit_group(own_commit_group),
      live(own_live),
      hosted(std::ranges::count(intake_ranks(planned), rank) > 0),
      sorts(sorts_on(planned, rank)),
      only_steps(!sorts && !planned.key && !planned.kind.has_timers && !planned.kind.is_source &&
                 !takes_rounds(planned)),
      checkpointed(restored != nullptr && planned.kind.is_stateful && planned.runs_on(rank) &&
                   !has_ended(restored, id)),
      passes_steps(!planned.kind.is_stateful && !planned.kind.is_source && !takes_rounds(planned)),
      open_inputs(planned.inputs.size() + planned.askers.size()),
      undrained_peers(whole.nodes() - 1),
      gate(live, hosted && takes_epochs_in_order(planned), open_tasks(whole, id, rank, restored)),
      instances(whole.cluster.devices(rank)),
      published(planned.outputs.size()),
      versions_used(planned.outputs.size()),
      version_jumps(planned.outputs.size()),
      snapshot(id, planned.key.has_value()),
      is_alone_(whole.nodes() == 1),
      forgets_requests_(forgets_requests(whole, id)) {
  if (restored != nullptr) {
    restore_versions(*restored);
  }
  if (has_ended(restored, id)) {
    return;
  }
  if (restored != nullptr && hosted && held_replies::are_needed(whole, id)) {
    replies.emplace(saved_for(restored, id));
  }
  for (const device_assignment& place : planned.assignments[rank]) {
    instances[place.device] = instance_pool(place, planned.key.has_value());
  }
}

void stage_flow::restore_versions(const restore_point& restored) {
  if (const saved_stage* saved = saved_for(&restored, id)) {
    position = saved->position;
    for (const auto& [output, latest] : saved->published) {
      published[output] = latest;
    }
  }
  snapshot.set_committed(published);
  for (std::size_t output = 0; output < published.size(); ++output) {
    if (const auto used = restored.versions.find({id, output}); used != restored.versions.end()) {
      versions_used[output] = used->second;
      if (std::uint64_t& version = published[output].version;
          version > 0 && version < used->second) {
        version_jumps[output] = used->second + 1 - version;
        version = used->second + 1;
      }
    }
  }
}

std::size_t stage_flow::capacity() const {
  std::size_t total = 0;
  for (const instance_pool& pool : instances) {
    total += pool.is_overflow() ? 0 : pool.capacity();
  }
  return total;
}

std::size_t stage_flow::running() const {
  std::size_t total = 0;
  for (const instance_pool& pool : instances) {
    total += pool.is_overflow() ? 0 : pool.running();
  }
  return total;
}

duration stage_flow::highest(duration (instance_pool::*cost)() const) const {
  duration found{};
  for (const instance_pool& pool : instances) {
    found = std::max(found, pool.is_overflow() ? duration() : (pool.*cost)());
  }
  return found;
}

std::size_t stage_flow::waiting() const {
  std::size_t total = gate.held().tasks.size() + queue.size().tasks + queue.held() +
                      (replies ? replies->size() : 0);
  for (const auto& each : inboxes) {
    total += each->waiting();
  }
  return total;
}

std::size_t stage_flow::load() const {
  std::size_t total = queue.size().tasks + queue.held();
  for (const instance_pool& pool : instances) {
    for (const instance_pool::instance& each : pool.all()) {
      total += each.cell->standing.deferred + (each.running ? 1 : 0);
    }
  }
  return total;
}

bool stage_flow::forgets(const task& open) const {
  return (forgets_requests_ && request_number(open)) || (!planned.has_effects && is_question(open));
}

bool stage_flow::arrivals_have_ended() const {
  return life != stage_life::open && undrained_peers == 0 && queue.is_exhausted() &&
         gate.held().since == never && (!replies || replies->size() == 0) &&
         std::ranges::none_of(inboxes, &inbox::holds_back);
}

void stage_flow::count_calls(std::uint64_t epoch, int change) {
  live.add(epoch, change);
  const int left = calls[epoch] += change;
  invariant(left >= 0, "a call ends only once");
  if (left == 0) {
    calls.erase(epoch);
  }
}

task_distance stage_flow::distance_of(const task_envelope& open) const {
  if (is_alone_) {
    return task_distance::at_instance;
  }
  if (sorts && (planned.ordered || planned.gather)) {
    return task_distance::at_sorter;
  }
  const bool needs_sorting = std::ranges::count(open.spans, id, &order_span::orderer) > 0;
  return !needs_sorting && last->is_for_this_node(open.item) ? task_distance::at_instance
                                                             : task_distance::unsent;
}

void stage_flow::record_open(task_envelope& late, open_tasks::place at) {
  if (forgets(late.item)) {
    for (const order_span& span : late.spans) {
      gate.open().add(span);
    }
  } else {
    gate.open().add(late, distance_of(late), at);
  }
  late.recorded_in = std::min(late.recorded_in, live.epoch());
  gate.promote(late);
}

}  // namespace spillway
