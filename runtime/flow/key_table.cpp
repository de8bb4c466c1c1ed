#include "runtime/flow/key_table.hpp"

#include <algorithm>
#include <utility>

#include "runtime/base/invariant.hpp"
#include "runtime/flow/batch_rule.hpp"

namespace spillway {
namespace {

std::size_t awaits_outside(const actor_cell& cell) {
  const actor_standing& standing = cell.standing;
  return (standing.resume_at && !standing.awaits_version_after) || standing.deferred > 0 ? 1 : 0;
}

template <class Schedule>
void reschedule(Schedule& schedule, std::string_view name, run_time& kept, run_time wanted) {
  if (kept == wanted) {
    return;
  }
  schedule.erase({kept, name});
  kept = wanted;
  if (wanted != never) {
    schedule.emplace(wanted, name);
  }
}

template <class Schedule>
run_time first_of(const Schedule& schedule) {
  return schedule.empty() ? never : schedule.begin()->first;
}

template <class Cell>
void sort_by_name(std::vector<Cell*>& cells) {
  std::ranges::sort(cells, {}, &Cell::name);
}

/// For a list in which each cell knows its own place.
template <class Cell>
void unlist(std::vector<Cell*>& list, std::uint32_t Cell::* place, Cell& leaver) {
  list.back()->*place = leaver.*place;
  list[leaver.*place] = list.back();
  list.pop_back();
  leaver.*place = key_table::unlisted;
}

}  // namespace

key_table::cell& key_table::find_or_add(const std::string& name) {
  auto found = cells_.find(name);
  if (found == cells_.end()) {
    auto added = std::make_unique<cell>();
    added->name = name;
    const std::string_view lasting = added->name;
    found = cells_.emplace(lasting, std::move(added)).first;
  }
  mark_ended(*found->second, false);
  return *found->second;
}

void key_table::restore(saved_instance saved) {
  cell& restored = find_or_add(saved.name);
  restored.stored = true;
  if (!saved.waiting.empty()) {
    note_change(restored);  // From now on they are committed as open tasks.
  }
  if (saved.state) {
    restored.standing.alive = true;
    for (const auto& [name, due] : saved.timers) {
      restored.standing.timer_at = std::min(restored.standing.timer_at, due);
    }
    saved.waiting.clear();
    restored.saved = std::make_unique<saved_instance>(std::move(saved));
    consider(restored, {});
  }
}

void key_table::count(const task_queue::entry& letter, int sign) {
  const auto add = [&](queue_size& total) {
    total.tasks += sign;
    total.bytes += sign * letter.content.bytes;
  };
  add(waiting_);
  if (letter.from == task_queue::made_here) {
    add(made_here_);
  }
}

key_table::cell& key_table::post(const std::string& name, task_queue::entry letter, run_time now) {
  cell& addressee = find_or_add(name);
  count(letter, +1);
  addressee.mail.push_back(std::move(letter));
  note_mail(addressee);
  consider(addressee, now);
  return addressee;
}

task_queue::entry key_table::take_letter(cell& from) {
  task_queue::entry taken = std::move(from.mail.front());
  from.mail.pop_front();
  count(taken, -1);
  note_mail(from);
  return taken;
}

void key_table::put_back(cell& to, task_envelope returned) {
  to.mail.push_front({std::move(returned), task_queue::staying});
  count(to.mail.front(), +1);
  note_mail(to);
}

void key_table::note_mail(cell& changed) {
  if (changed.mail.empty()) {
    unlist(with_mail_, &cell::mail_place, changed);
  } else if (changed.mail_place == unlisted) {
    changed.mail_place = with_mail_.size();
    with_mail_.push_back(&changed);
  }
}

void key_table::visit(const envelope_visitor& see) {
  for (cell* each : with_mail_) {
    for (task_queue::entry& letter : each->mail) {
      see(letter.content);
    }
  }
}

std::vector<task_queue::entry> key_table::take_oldest(std::string_view name, run_time now) {
  const auto has_mail = [](const cell* each) { return !each->mail.empty(); };
  cell* loser = nullptr;
  if (const auto own = cells_.find(name); own != cells_.end() && has_mail(own->second.get())) {
    loser = own->second.get();
  } else if (const auto other = std::ranges::find_if(line_, has_mail); other != line_.end()) {
    loser = *other;
    line_.erase(other);
    loser->lined = false;
  }
  std::vector<task_queue::entry> taken;
  if (loser != nullptr) {
    for (std::size_t left = loser->mail.front().content.together; left > 0; --left) {
      taken.push_back(take_letter(*loser));
    }
    consider(*loser, now);
  }
  return taken;
}

void key_table::hear(actor_notice notice, run_time now) {
  const auto found = cells_.find(notice.to.key_name);
  if (found != cells_.end() && !found->second->ended) {
    found->second->hear(std::move(notice));
    consider(*found->second, now);
  }
}

void key_table::flush(run_time now) { move_on(life::flushing, now); }
void key_table::end_input(run_time now) { move_on(life::input_ended, now); }
void key_table::close(run_time now) { move_on(life::closed, now); }

void key_table::move_on(life to, run_time now) {
  if (life_ >= to) {
    return;
  }
  life_ = to;
  std::vector<cell*> all;
  all.reserve(cells_.size());
  for (const auto& [name, each] : cells_) {
    all.push_back(each.get());
  }
  sort_by_name(all);
  for (cell* each : all) {
    consider(*each, now);
  }
}

// When its mail can be taken. Zero if at once.
run_time key_table::batch_due(const cell& of) const {
  if (of.awaits_save || of.mail.empty() || of.standing.deferred >= stage_->concurrency) {
    return never;
  }
  return life_ != life::open || of.mail.size() >= stage_->batch_least
             ? run_time()
             : std::max(short_batch_due(*stage_, of.mail.front().content, step_cost_), run_time(1));
}

std::optional<step_batch::call> key_table::wanted(const cell& of, run_time now, bool alarms) const {
  using call = step_batch::call;
  const actor_standing& standing = of.standing;
  if (of.awaits_save && of.is_between_calls() && !standing.retiring) {
    return std::nullopt;
  }
  if (standing.resume_at) {
    return of.resumes_at() <= now ? std::optional(call::resume) : std::nullopt;
  }
  if (!of.completed.empty()) {
    return call::collect;
  }
  if (standing.alive && standing.deferred == 0 &&
      (standing.retiring || (life_ == life::closed && of.mail.empty()))) {
    return call::finish;
  }
  if (is_done(of)) {
    return std::nullopt;
  }
  const run_time horizon = alarms || standing.deferred > 0 ? now : run_time();
  const bool can_step = !standing.retiring && batch_due(of) <= now;
  // Whichever came first: a task that was waiting may well put the timer off.
  if (standing.timer_at <= horizon &&
      !(can_step && of.mail.front().content.queued_at <= standing.timer_at)) {
    return call::timer;
  }
  return can_step ? std::optional(call::step) : std::nullopt;
}

void key_table::consider(cell& changed, run_time now) {
  if (changed.busy || changed.lined) {
    return;
  }
  run_time sleeps_until = never;
  run_time alarm_at = never;
  const auto call = wanted(changed, now, !alarms_held_);
  if (call) {
    changed.lined = true;
    changed.lined_at = now;
    line_.push_back(&changed);
  } else if (changed.standing.resume_at) {
    sleeps_until = *changed.standing.resume_at;
  } else {
    sleeps_until = changed.standing.retiring ? never : batch_due(changed);
    if (changed.standing.deferred > 0) {
      sleeps_until = std::min(sleeps_until, changed.standing.timer_at);
    } else if (!changed.awaits_save && !is_done(changed)) {
      alarm_at = changed.standing.timer_at;
    }
  }
  reschedule(sleepers_, changed.name, changed.sleeps_until, sleeps_until);
  reschedule(alarms_, changed.name, changed.alarm_at, alarm_at);
  if (!call && !changed.awaits_save && !changed.standing.alive && !changed.standing.resume_at &&
      changed.mail.empty()) {
    forget(changed);
  }
}

void key_table::note_change(cell& changed) {
  if (snapshot_ != nullptr && changed.change == unlisted && !changed.awaits_save) {
    changed.change = changed_.size();
    changed_.push_back(&changed);
  }
}

void key_table::mark_ended(cell& changed, bool ended) {
  ended_ -= changed.ended ? 1 : 0;
  changed.ended = ended;
  ended_ += ended ? 1 : 0;
}

void key_table::forget(cell& ended) {
  mark_ended(ended, ended.stored);
  if (!ended.stored) {
    if (ended.change != unlisted) {
      unlist(changed_, &cell::change, ended);
    }
    cells_.erase(cells_.find(ended.name));
  }
}

std::optional<run_time> key_table::ready_since(run_time now) const {
  if (!line_.empty()) {
    return line_.front()->lined_at;
  }
  const run_time first = std::min(first_of(sleepers_), alarms_held_ ? never : first_of(alarms_));
  return first <= now ? std::optional(first) : std::nullopt;
}

std::optional<step_batch::turn> key_table::take_turn(run_time now) {
  while (first_of(sleepers_) <= now) {
    consider(*cells_.at(sleepers_.begin()->second), now);
  }
  while (!alarms_held_ && first_of(alarms_) <= now) {
    consider(*cells_.at(alarms_.begin()->second), now);
  }
  while (!line_.empty()) {
    cell& next = *line_.front();
    line_.pop_front();
    next.lined = false;
    if (const auto call = next.busy ? std::nullopt : wanted(next, now, true)) {
      note_change(next);
      next.busy = true;
      ++busy_;
      awaiting_ -= spillway::awaits_outside(next);
      return step_batch::turn{&next, *call};
    }
    consider(next, now);
  }
  return std::nullopt;
}

void key_table::release(const step_batch::turn& ended, run_time now) {
  cell& used = static_cast<cell&>(*ended.cell);
  used.busy = false;
  --busy_;
  awaiting_ += spillway::awaits_outside(used);
  if (ended.what == step_batch::call::save && ended.begun) {
    end_saving(used);
  } else if (used.awaits_save) {
    in_calls_.erase(&used);
    save_when_between_calls(used);
  }
  consider(used, now);
}

void key_table::begin_saving(run_time now) {
  invariant(!is_saving(), "a stage's keys are saved for one epoch at a time");
  // Both lists keep their room, or each checkpoint would grow them again in new places.
  unsaved_.reserve(changed_.size());
  awaiting_save_ = changed_.size();
  for (cell* each : changed_) {
    each->change = unlisted;
    each->awaits_save = true;
    save_when_between_calls(*each);
    consider(*each, now);
  }
  changed_.clear();
  sort_by_name(unsaved_);
}

void key_table::save_when_between_calls(cell& changed) {
  // A checkpoint does not say that a key is to retire, so that comes first.
  if (!changed.is_between_calls() || changed.standing.retiring) {
    in_calls_.insert(&changed);
  } else if (changed.standing.alive && !changed.saved) {
    unsaved_.push_back(&changed);
  } else {
    if (changed.saved || changed.stored) {
      snapshot_->add(changed.saved ? *changed.saved : saved_instance{changed.name});
    }
    end_saving(changed);
  }
}

void key_table::end_saving(cell& saved) {
  saved.stored = saved.standing.alive;
  saved.awaits_save = false;
  --awaiting_save_;
}

void key_table::stop_waiting_for_calls(run_time now) {
  std::vector<cell*> released(in_calls_.begin(), in_calls_.end());
  in_calls_.clear();
  sort_by_name(released);
  awaiting_save_ -= released.size();
  for (cell* each : released) {
    each->awaits_save = false;
    note_change(*each);
    consider(*each, now);
  }
}

bool key_table::is_held_up_by_saving() const {
  return std::ranges::any_of(in_calls_, [&](const cell* each) {
    const actor_standing& standing = each->standing;
    return !each->busy && !standing.resume_at && !each->mail.empty() &&
           standing.deferred < stage_->concurrency;
  });
}

key_table::cell& key_table::take_unsaved() {
  cell& taken = *unsaved_.back();
  unsaved_.pop_back();
  taken.busy = true;
  ++busy_;
  return taken;
}

run_time key_table::next_wake(run_time now) const {
  const auto after_now = [&](const schedule& times) {
    const auto next = times.lower_bound({now + run_time(1), {}});
    return next == times.end() ? never : next->first;
  };
  return std::min(after_now(sleepers_), after_now(alarms_));
}

run_time key_table::first_alarm() const { return first_of(alarms_); }

}  // namespace spillway
