#include "runtime/flow/instance_pool.hpp"

#include <algorithm>
#include <utility>

#include "runtime/data/quotient.hpp"

namespace spillway {
namespace {

void blend(duration& average, duration total, std::size_t count) {
  const duration sample = std::max(quotient(total, count), duration(1));
  average = average == duration::zero() ? sample : (3 * average + sample) / 4;
}

}  // namespace

instance_pool::instance_pool(const seat& place, bool keyed)
    : capacity_(place.instances), width_(place.width), overflow_(place.overflow), keyed_(keyed) {
  while (keyed && instances_.size() < capacity_) {
    instances_.push_back({.at = phase::working});
  }
}

std::optional<std::size_t> instance_pool::idle(std::size_t concurrency) const {
  for (std::size_t number = 0; number < instances_.size(); ++number) {
    if (instances_[number].is_idle() && instances_[number].cell->standing.deferred < concurrency) {
      return number;
    }
  }
  return std::nullopt;
}

run_time instance_pool::next_wake(run_time now) const {
  run_time first = never;
  for (const instance& each : instances_) {
    const run_time due = each.cell->standing.resume_at.value_or(each.cell->standing.timer_at);
    if (!each.running && due > now) {
      first = std::min(first, due);
    }
  }
  return first;
}

bool instance_pool::awaits_outside() const {
  return std::ranges::any_of(instances_, [](const instance& each) {
    return each.cell->standing.resume_at > run_time() || each.cell->standing.deferred > 0;
  });
}

std::size_t instance_pool::running() const {
  return std::ranges::count(instances_, true, &instance::running);
}

std::size_t instance_pool::starting() const {
  return std::ranges::count(instances_, phase::starting, &instance::at);
}

bool instance_pool::all_finished() const {
  if (keyed_) {
    return running() == 0;
  }
  return (!instances_.empty() || capacity_ == 0 || overflow_) &&
         std::ranges::all_of(instances_,
                             [](const instance& each) { return each.at == phase::finished; });
}

void instance_pool::hear(actor_notice notice) {
  may_go_on_ = true;
  actor_cell& cell = *instances_[notice.to.instance].cell;
  cell.hear(std::move(notice));
}

void instance_pool::mark_changed() {
  for (instance& each : instances_) {
    each.changed = true;
  }
}

void instance_pool::begin(const stint& work) {
  if (work.begins_with == stint::call::start) {
    instances_.emplace_back();
  }
  instance& chosen = instances_[work.instance];
  chosen.running = true;
  if (work.begins_with == stint::call::finish && !keyed_) {
    chosen.at = phase::finishing;
  }
}

void instance_pool::end(const stint& work, duration cost) {
  instance& used = instances_[work.instance];
  used.running = false;
  used.changed = work.begins_with != stint::call::save;
  if (!used.changed) {
    return;
  }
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
    blend(start_cost_, cost, 1);
    return;
  }
  if (used.at == phase::finishing && !resume_at) {
    used.at = phase::finished;
  }
  if (work.outcome.steps > 0) {
    blend(step_cost_, cost, work.outcome.steps);
  }
  used.task_time += cost;
  if (work.outcome.completed > 0) {
    blend(task_cost_, std::exchange(used.task_time, {}), work.outcome.completed);
  }
}

}  // namespace spillway
