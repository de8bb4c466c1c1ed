#include "runtime/flow/node_flow.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/pipeline/seating.hpp"

namespace spillway {
namespace {
using namespace std::chrono_literals;

constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max() / 2;
constexpr std::size_t most_steps_in_stint = 256;

// A queue with no stated limit holds this much work, within these bounds.
constexpr duration queued_work = 100ms;
constexpr std::size_t fewest_queued = 16;
constexpr std::size_t most_queued = 1024;
constexpr std::size_t most_queued_bytes = std::size_t{64} << 20;
/// How far a queue stretches while its stage waits for a leader's first version.
constexpr std::size_t stretched_bytes = std::size_t{1} << 30;

/// An instance that starts faster than this is copied without a thought.
constexpr duration quick_start = 1ms;

/// A first task goes to another kind of device, to be timed, once it has waited this long.
constexpr duration overflow_trial = 20ms;

/// How many things of this cost fit in a stint.
std::size_t per_stint(duration cost) {
  return cost == 0ns ? 1 : std::clamp<std::size_t>(stint_length / cost, 1, most_steps_in_stint);
}

}  // namespace

node_flow::stage_state::stage_state(const planned_stage& described, stage_id id, int rank,
                                    std::size_t devices)
    : planned(described),
      hosted(std::ranges::count(intake_ranks(described), rank) > 0),
      groups(id),
      instances(devices),
      published(described.outputs.size()),
      open_inputs(described.inputs.size()) {
  for (const seat& place : described.seats[rank]) {
    instances[place.device] = instance_pool(place);
  }
  if (takes_rounds(described) && described.runs_on(rank)) {
    hands.emplace(described, rank);
  }
  if (hands && hosted) {
    dealer.emplace(described, id);
  }
}

std::size_t node_flow::stage_state::capacity() const {
  std::size_t total = 0;
  for (const instance_pool& pool : instances) {
    total += pool.is_overflow() ? 0 : pool.capacity();
  }
  return total;
}

std::size_t node_flow::stage_state::running() const {
  std::size_t total = 0;
  for (const instance_pool& pool : instances) {
    total += pool.is_overflow() ? 0 : pool.running();
  }
  return total;
}

duration node_flow::stage_state::task_cost() const {
  duration highest{};
  for (const instance_pool& pool : instances) {
    highest = std::max(highest, pool.is_overflow() ? 0ns : pool.task_cost());
  }
  return highest;
}

bool node_flow::stage_state::instances_have_finished() const {
  return std::ranges::all_of(instances, &instance_pool::all_finished);
}

node_flow::node_flow(const plan& planned, int rank)
    : plan_(planned), rank_(rank), links_(planned, rank), unfinished_(planned.stages.size()) {
  stages_.reserve(planned.stages.size());
  for (stage_id id = 0; id < planned.stages.size(); ++id) {
    stages_.emplace_back(planned.stages[id], id, rank, planned.cluster.devices(rank));
    for (const stage_id input : planned.stages[id].inputs) {
      stages_[input].consumers.push_back(id);
    }
    if (stages_[id].hands) {
      with_replicas_.push_back(id);
    }
    changed(id);
  }
  progress_.stages.resize(stages_.size());
  propagate();
}

// Producers that share a queue each take a step when it is full and wait at the door, so that none
// can keep the others out. A sole producer need not.
std::optional<stage_id> node_flow::blocked_by(stage_id id) const {
  for (const stage_id consumer : stages_[id].consumers) {
    const stage_state& next = stages_[consumer];
    const bool sole = next.planned.inputs.size() == 1 && plan_.nodes() == 1;
    if (sole ? next.queue.is_full() : next.queue.holds_output_of(id)) {
      return consumer;
    }
  }
  return std::nullopt;
}

const followed_output* node_flow::missing_leader(const stage_state& stage) const {
  for (const followed_output& leader : stage.planned.follows) {
    if (stages_[leader.stage].published[leader.output].version == 0) {
      return &leader;
    }
  }
  return nullptr;
}

bool node_flow::is_stretching(const stage_state& stage) const {
  return stage.planned.queue_stretches && stage.hosted && missing_leader(stage) != nullptr;
}

bool node_flow::input_has_ended(const stage_state& stage) const {
  return stage.drained && stage.drained_peers == plan_.nodes() - 1 && stage.queue.is_exhausted() &&
         stage.groups.is_empty();
}

std::optional<node_flow::next_call> node_flow::next(stage_id id, device_id device,
                                                    run_time now) const {
  const stage_state& stage = stages_[id];
  const instance_pool& pool = stage.instances[device];
  if (pool.capacity() == 0 || stage.finished || failure_) {
    return std::nullopt;
  }
  if (stage.hands) {
    return next_for_replica(id, device, now);
  }
  if (pool.size() == 0 && !pool.is_overflow()) {
    return next_call{stint::call::start, device};
  }
  if (blocked_by(id) || missing_leader(stage) != nullptr) {
    return std::nullopt;
  }
  const auto call = [&](stint::call what, std::size_t instance) {
    return next_call{what, device, instance, std::min(now, pool.free_since(instance))};
  };
  if (stage.planned.kind.is_source && draining_ && pool.interruptible()) {
    return call(stint::call::finish, 0);
  }
  if (const auto instance = pool.resumable(now)) {
    return call(stint::call::resume, *instance);
  }
  if (!stage.planned.kind.is_source && !input_has_ended(stage)) {
    return next_for_input(stage, device, now);
  }
  if (const auto instance = pool.idle()) {
    const bool produces = stage.planned.kind.is_source && !stage.producing && !draining_;
    return call(produces ? stint::call::produce : stint::call::finish, *instance);
  }
  return std::nullopt;
}

std::optional<node_flow::next_call> node_flow::next_for_input(const stage_state& stage,
                                                              device_id device,
                                                              run_time now) const {
  const instance_pool& pool = stage.instances[device];
  const bool gathers = stage.planned.gather.has_value();
  const std::size_t waiting = gathers ? stage.groups.ready() : stage.queue.size().tasks;
  if (waiting == 0) {
    return std::nullopt;
  }
  const run_time since = (gathers ? stage.groups.front().back() : stage.queue.front()).queued_at;
  if (pool.is_overflow() && !overflow_pays(stage, device, waiting, now - since)) {
    return std::nullopt;
  }
  if (const auto instance = pool.idle()) {
    return next_call{stint::call::step, device, *instance, since};
  }
  if (pool.size() == pool.capacity() || waiting <= pool.starting() * stage.planned.batch) {
    return std::nullopt;
  }
  // Another copy pays once the waiting, past or foreseen, costs as much as starting it.
  const duration waiting_cost =
      std::max({now - since, pool.task_cost() * static_cast<duration::rep>(waiting), quick_start});
  if (pool.size() == 0 || stage.queue.is_full() ||
      (pool.start_cost() > 0ns && pool.start_cost() <= waiting_cost)) {
    return next_call{stint::call::start, device, pool.size(), since};
  }
  return std::nullopt;
}

// Whether the other kind of device would be done with a task before the preferred one got to the
// end of the queue.
bool node_flow::overflow_pays(const stage_state& stage, device_id device, std::size_t waiting,
                              duration waited) {
  const duration cost = stage.instances[device].task_cost();
  if (cost == 0ns) {
    return stage.instances[device].running() == 0 && waited >= overflow_trial;
  }
  const auto lanes = static_cast<double>(std::max<std::size_t>(stage.running(), 1));
  return cost < scaled(stage.task_cost(), static_cast<double>(waiting) / lanes) || cost < waited;
}

run_time node_flow::next_wake(stage_id id, run_time now) const {
  run_time first = never;
  for (const instance_pool& pool : stages_[id].instances) {
    first = std::min(first, pool.next_wake(now));
  }
  return first;
}

void node_flow::begin(stage_id id, next_call chosen, run_time now, stint& work) {
  stage_state& stage = stages_[id];
  work.stage = id;
  work.device = chosen.device;
  work.instance = chosen.instance;
  work.begins_with = chosen.call;
  work.width =
      chosen.device == host_device_id ? seat_on(stage.planned, rank_, chosen.device)->width : 1;
  work.recalled = false;
  work.outcome = {.began = now, .ended = now};
  for (const followed_output& leader : stage.planned.follows) {
    work.leaders.push_back(stages_[leader.stage].published[leader.output]);
  }
  size_stint(stage, work);
  stage.instances[work.device].begin(work);
  stage.producing = stage.producing || chosen.call == stint::call::produce;
  if (stage.hands && (chosen.call == stint::call::step || chosen.call == stint::call::finish)) {
    stage.hands->play(work);
  } else if (chosen.call == stint::call::step) {
    take_inputs(id, work);
    changed(id);
    propagate();
  }
}

void node_flow::size_stint(const stage_state& stage, stint& work) const {
  queue_size room{unlimited, unlimited};
  for (const stage_id consumer : stage.consumers) {
    const queue_size free = stages_[consumer].queue.room();
    room = {std::min(room.tasks, free.tasks), std::min(room.bytes, free.bytes)};
  }
  const std::size_t claimants = stage.running() + 1;
  work.room_tasks = std::max<std::size_t>(room.tasks / claimants, 1);
  work.room_bytes = std::max<std::size_t>(room.bytes / claimants, 1);
  work.most_steps = per_stint(stage.instances[work.device].step_cost());
}

void node_flow::take_inputs(stage_id id, stint& work) {
  stage_state& stage = stages_[id];
  if (stage.planned.gather) {
    work.inputs = stage.groups.pop();
    work.batch = work.inputs.size();
    return;
  }
  work.batch = stage.planned.batch;
  const std::size_t cheap =
      std::min(per_stint(stage.instances[work.device].task_cost()), work.room_tasks);
  const std::size_t wanted = std::max(work.batch, cheap - cheap % work.batch);
  while (work.inputs.size() < wanted && stage.queue.size().tasks > 0) {
    const parcel& taken = work.inputs.emplace_back(pop(id));
    if (work.inputs.size() > work.batch) {
      ++work.extra_tasks;
      work.extra_bytes += taken.bytes;
    }
  }
  stage.queue.reserve({work.extra_tasks, work.extra_bytes});
}

parcel node_flow::pop(stage_id id) {
  task_queue::entry taken = stages_[id].queue.pop();
  if (taken.from >= 0) {
    links_.owe(taken.from, id, taken.content.bytes);
  }
  return std::move(taken.content);
}

void node_flow::recall(stint& work, run_time now) {
  work.recalled = true;
  absorb(work, now);
  propagate();
}

void node_flow::absorb(stint& work, run_time now) {
  stage_state& stage = stages_[work.stage];
  // The first step's inputs are never taken back: their room in the queue is gone.
  while (work.inputs.size() > std::max(work.inputs_taken, work.batch)) {
    stage.queue.put_back(std::move(work.inputs.back()));
    work.inputs.pop_back();
  }
  stage.queue.release({std::exchange(work.extra_tasks, 0), std::exchange(work.extra_bytes, 0)});
  changed(work.stage);

  stint_results& results = work.results;
  if (stage.hands && !stage.hands->is_first(work)) {
    results.publications.clear();
  }
  for (auto& [output, value] : results.publications) {
    versioned_task& latest = stage.published[output];
    latest = {latest.version + 1, std::move(value)};
    links_.publish(work.stage, output, latest);
    for (const stage_id follower : stage.planned.outputs[output].followers) {
      changed(follower);
    }
  }
  for (auto& [consumer, content] : results.deliveries) {
    content.queued_at = now;
    stages_[consumer].queue.push({std::move(content), task_queue::made_here, work.stage});
  }
  for (const stage_id consumer : stage.consumers) {
    changed(consumer);
  }
  for (const group_mark& spent : results.spent_marks) {
    spend(spent);
  }

  stage_progress& done = progress_.stages[work.stage];
  done.completed += results.latencies.size();
  done.spilled += stage.instances[work.device].is_overflow() ? results.latencies.size() : 0;
  done.emitted += std::exchange(results.emitted, 0);
  for (const duration latency : results.latencies) {
    done.latency.record(latency);
    done.late += latency > stage.planned.deadline.value_or(duration::max()) ? 1 : 0;
  }
  results.deliveries.clear();
  results.publications.clear();
  results.spent_marks.clear();
  results.latencies.clear();
}

void node_flow::spend(const group_mark& spent) {
  if (stages_[spent.gatherer].hosted) {
    stages_[spent.gatherer].groups.add(spent);
  } else {
    links_.send_spent(spent);
  }
}

void node_flow::settle(stint& work, occupancy held, run_time now) {
  const stint::ending& outcome = work.outcome;
  absorb(work, now);
  // The one leaves out the wait for a lane to wake, and the other the time spent parked.
  stages_[work.stage].instances[work.device].end(
      work, std::min(outcome.ended - outcome.began, held.total));
  account(work, held);
  if (auto& hands = stages_[work.stage].hands) {
    hands->settle(work);
  }
  if (work.begins_with != stint::call::start) {
    // A source that has only been waiting for its first task has not begun the run.
    if (outcome.completed > 0 || stages_[work.stage].planned.takes_partition()) {
      progress_.first_task = std::min(progress_.first_task, outcome.began);
    }
    progress_.last_task = std::max(progress_.last_task, outcome.ended);
  }
  if (outcome.failure) {
    progress_.stages[work.stage].failed += outcome.failed_tasks;
    fail(*outcome.failure);
  }
  work.inputs.clear();
  work.inputs_taken = 0;
  work.leaders.clear();
  propagate();
}

queue_size node_flow::limit_for(stage_id id) const {
  const stage_state& stage = stages_[id];
  const planned_stage& planned = stage.planned;
  if (is_stretching(stage)) {
    return {unlimited, std::max(stretched_bytes, planned.queue_bytes.value_or(0))};
  }
  if (planned.queue_tasks || planned.queue_bytes) {
    return {planned.queue_tasks.value_or(unlimited), planned.queue_bytes.value_or(unlimited)};
  }
  const duration cost = stage.hosted ? stage.task_cost() : links_.remote_cost(id);
  const std::size_t copies = std::max<std::size_t>(stage.capacity(), 1);
  const std::size_t by_cost = cost > 0ns ? copies * (queued_work / cost) : 0;
  return {std::max({fewest_queued, 2 * copies * planned.batch, std::min(by_cost, most_queued)}),
          most_queued_bytes};
}

void node_flow::changed(stage_id id) { changed_.push_back(id); }

void node_flow::propagate() {
  while (!changed_.empty()) {
    const stage_id id = changed_.back();
    changed_.pop_back();
    stage_state& stage = stages_[id];
    const queue_size limit = limit_for(id);
    stage.queue.set_limit(limit);
    while (stage.planned.gather && stage.hosted && stage.queue.size().tasks > 0 &&
           stage.groups.ready() < stage.capacity()) {
      stage.groups.add(pop(id));
      stage.queue.set_limit(limit);
    }
    if (plan_.nodes() > 1 && !std::exchange(stage.awaits_exchange, true)) {
      awaiting_exchange_.push_back(id);
    }
    if (!stage.drained && stage.open_inputs == 0 && stage.queue.movable() == 0) {
      stage.drained = true;
      links_.announce_drained(id);
    }
    if (stage.drained && !stage.finished && stage.instances_have_finished()) {
      finish(id);
    }
  }
}

void node_flow::finish(stage_id id) {
  stage_state& stage = stages_[id];
  stage.finished = true;
  --unfinished_;
  for (const stage_id consumer : stage.consumers) {
    --stages_[consumer].open_inputs;
    changed(consumer);
  }
  for (std::size_t output = 0; stage.hosted && output < stage.published.size(); ++output) {
    const planned_output& planned = stage.planned.outputs[output];
    if (planned.followers.empty() || stage.published[output].version > 0) {
      continue;
    }
    if (draining_) {
      fail(fmt::format(R"(the run was interrupted before "{}" had emitted what "{}" follows)",
                       stage.planned.name, plan_.stages[planned.followers.front()].name));
    } else {
      fail(fmt::format(R"(stage "{}" follows "{}{}{}", which ended without emitting anything)",
                       plan_.stages[planned.followers.front()].name, stage.planned.name,
                       planned.name.empty() ? "" : ".", planned.name));
    }
  }
}

void node_flow::fail(std::string cause) {
  if (!failure_) {
    failure_ = std::move(cause);
  }
}

}  // namespace spillway
