#include "runtime/flow/instance_pool.hpp"

#include <algorithm>
#include <utility>

#include "runtime/base/invariant.hpp"
#include "runtime/base/quotient.hpp"

namespace spillway {
namespace {

/// An instance that starts faster than this is copied without a thought.
constexpr duration quick_start = std::chrono::milliseconds(1);

void blend(duration& average, duration total, std::size_t count) {
  const duration sample = std::max(quotient(total, count), duration(1));
  average = average == duration::zero() ? sample : (3 * average + sample) / 4;
}

}  // namespace

instance_pool::instance_pool(const device_assignment& place, bool keyed)
    : capacity_(place.instances), width_(place.width), overflow_(place.overflow), keyed_(keyed) {
  while (keyed && instances_.size() < capacity_) {
    instances_.push_back({.at = phase::working});
    index(instances_.size() - 1);
  }
}

void instance_pool::index(std::size_t number) {
  instance& own = instances_[number];
  const actor_cell& cell = *own.cell;
  const actor_standing& standing = cell.standing;
  tasks_held_.set(number,
                  own.is_idle() ? standing.deferred : std::numeric_limits<std::size_t>::max());
  const run_time unsuspended = cell.completed.empty() ? standing.timer_at : run_time();
  due_.set(number, own.running ? never : standing.resume_at ? cell.resumes_at() : unsuspended);
  awaiting_ -= own.awaits_outside ? 1 : 0;
  own.awaits_outside = standing.deferred > 0 || (!own.running && standing.sleeps());
  awaiting_ += own.awaits_outside ? 1 : 0;
}

run_time instance_pool::next_wake(run_time now) const {
  run_time first = never;
  const run_time of_others = due_.for_each_at_most(now, [&](std::size_t number) {
    const actor_standing& standing = instances_[number].cell->standing;
    const run_time due = standing.resume_at.value_or(standing.timer_at);
    first = due > now ? std::min(first, due) : first;
  });
  return std::min(first, of_others);
}

bool instance_pool::all_finished() const {
  if (keyed_) {
    return running_ == 0;
  }
  return (!instances_.empty() || capacity_ == 0 || overflow_) && finished_ == instances_.size();
}

bool instance_pool::wants_copy(const planned_stage& stage, const backlog& waiting,
                               run_time now) const {
  const bool is_asked_for = stage.instances.has_value();
  // Behind a full queue the backlog may be of any size, so the copies may double.
  const bool has_use = waiting.inputs > starting_ * stage.batch ||
                       (waiting.holds_up_producers && (is_asked_for || 2 * starting_ < size()));
  if (size() == capacity_ || !has_use) {
    return false;
  }
  if (size() == 0 || is_asked_for) {
    return true;
  }
  // Another copy pays once the backlog, past and foreseen, has cost as much as starting one does.
  // Until a task is complete, what the first has taken so far stands for its cost.
  const duration each = task_cost_ > duration()
                            ? task_cost_
                            : quotient(now - std::min(now, first_step_at_), stage.batch);
  // A step may empty a short queue, which is then full again at once.
  const run_time since =
      waiting.holds_up_producers ? std::min(waiting.since, saturated_since_) : waiting.since;
  const duration past = now - std::min(now, std::max(since, grown_at_));
  const duration foreseen = each * static_cast<duration::rep>(waiting.tasks);
  return start_cost() > duration() && start_cost() <= std::max(past + foreseen, quick_start);
}

void instance_pool::hear(actor_notice notice) {
  may_go_on_ = true;
  const std::size_t number = notice.to.instance;
  instances_[number].cell->hear(std::move(notice));
  index(number);
}

void instance_pool::mark_changed() {
  for (instance& each : instances_) {
    each.changed = true;
  }
}

void instance_pool::begin(const step_batch& work) {
  if (work.begins_with == step_batch::call::start) {
    instances_.emplace_back();
    ++starting_;
  }
  instance& chosen = instances_[work.instance];
  invariant(!chosen.running, "an instance takes one call at a time");
  chosen.running = true;
  ++running_;
  if (work.begins_with == step_batch::call::step) {
    first_step_at_ = std::min(first_step_at_, work.outcome.began);
    if (work.outcome.began - chosen.since > step_cost_ / 4) {
      saturated_since_ = work.outcome.began;
    }
  }
  if (work.begins_with == step_batch::call::finish && !keyed_) {
    chosen.at = phase::finishing;
  }
  index(work.instance);
}

void instance_pool::end(const step_batch& work, duration cost) {
  instance& used = instances_[work.instance];
  used.running = false;
  --running_;
  used.changed = work.begins_with != step_batch::call::save;
  if (used.changed) {
    measure(used, work, cost);
  }
  index(work.instance);
}

void instance_pool::measure(instance& used, const step_batch& work, duration cost) {
  const std::optional<run_time> resume_at = used.cell->standing.resume_at;
  may_go_on_ = may_go_on_ || resume_at;
  if (!resume_at) {
    used.in_hand.reset();
  }
  used.since = std::max(work.outcome.ended, resume_at.value_or(run_time()));
  batch_limit_ = work.outcome.batch_limit;
  if (used.at == phase::starting) {
    grown_at_ = work.outcome.ended;
    used.at = phase::working;
    --starting_;
    blend(start_cost_, cost, 1);
    return;
  }
  if (used.at == phase::finishing && !resume_at) {
    used.at = phase::finished;
    ++finished_;
  }
  if (work.outcome.steps > 0) {
    blend(step_cost_, cost, work.outcome.steps);
  }
  used.task_time += cost;
  if (work.outcome.completed > 0) {
    blend(task_cost_, std::exchange(used.task_time, {}), work.outcome.completed);
  }
  used.row_time += cost;
  if (work.outcome.rows > 0) {
    const duration time = std::exchange(used.row_time, {});
    blend(row_cost_, time, work.outcome.rows);
    // The first blocks are small, and their cost is mostly that of the call.
    row_cost_ = std::min(row_cost_, 2 * quotient(time, work.outcome.rows) + duration(1));
  }
}

}  // namespace spillway
