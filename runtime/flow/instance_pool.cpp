#include "runtime/flow/instance_pool.hpp"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {

void blend(duration& average, duration total, std::size_t count) {
  const duration sample = std::max(total / static_cast<duration::rep>(count), duration(1));
  average = average == duration::zero() ? sample : (3 * average + sample) / 4;
}

}  // namespace

template <class Predicate>
std::optional<std::size_t> instance_pool::find_free(Predicate wanted) const {
  for (std::size_t number = 0; number < instances_.size(); ++number) {
    if (!instances_[number].running && wanted(instances_[number])) {
      return number;
    }
  }
  return std::nullopt;
}

// The one that has waited longest, so that no generator is left behind another for good.
std::optional<std::size_t> instance_pool::resumable(run_time now) const {
  std::optional<std::size_t> longest;
  for (std::size_t number = 0; number < instances_.size(); ++number) {
    const instance& each = instances_[number];
    if (!each.running && each.resume_at.value_or(never) <= now &&
        (!longest || each.since < instances_[*longest].since)) {
      longest = number;
    }
  }
  return longest;
}

std::optional<std::size_t> instance_pool::idle() const {
  return find_free(
      [](const instance& each) { return each.at == phase::working && !each.resume_at; });
}

bool instance_pool::is_idle(std::size_t number) const {
  const instance& asked = instances_[number];
  return asked.at == phase::working && !asked.running && !asked.resume_at;
}

std::optional<std::size_t> instance_pool::interruptible() const {
  return find_free(
      [](const instance& each) { return each.at == phase::working && each.resume_at; });
}

run_time instance_pool::next_wake(run_time now) const {
  run_time first = never;
  for (const instance& each : instances_) {
    if (!each.running && each.resume_at > now) {
      first = std::min(first, *each.resume_at);
    }
  }
  return first;
}

std::size_t instance_pool::running() const {
  return std::ranges::count(instances_, true, &instance::running);
}

std::size_t instance_pool::starting() const {
  return std::ranges::count(instances_, phase::starting, &instance::at);
}

bool instance_pool::all_finished() const {
  return (!instances_.empty() || capacity_ == 0 || overflow_) &&
         std::ranges::all_of(instances_,
                             [](const instance& each) { return each.at == phase::finished; });
}

void instance_pool::begin(const stint& work) {
  if (work.begins_with == stint::call::start) {
    instances_.emplace_back();
  }
  instance& chosen = instances_[work.instance];
  chosen.running = true;
  if (work.begins_with == stint::call::finish) {
    chosen.at = phase::finishing;
  }
}

void instance_pool::end(const stint& work, duration cost) {
  instance& used = instances_[work.instance];
  used.running = false;
  used.resume_at = work.outcome.resume_at;
  used.since = std::max(work.outcome.ended, used.resume_at.value_or(run_time()));
  if (used.at == phase::starting) {
    used.at = phase::working;
    blend(start_cost_, cost, 1);
    return;
  }
  if (used.at == phase::finishing && !used.resume_at) {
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
