#include "runtime/scheduling/core_dispatcher.hpp"

#include <algorithm>
#include <utility>

#include "runtime/model/device_assignment.hpp"
#include "runtime/model/replica_places.hpp"

namespace spillway {

core_dispatcher::core_dispatcher(const plan& planned, int rank, node_flow& flow, lane_table& lanes)
    : plan_(planned),
      flow_(flow),
      lanes_(lanes),
      cores_(planned.cluster.partitions(rank, host_device_id), planned.stages.size(), lanes),
      index_(planned.stages.size()),
      workers_(flow, lanes, cores_) {
  stages_.reserve(planned.stages.size());
  for (const planned_stage& stage : planned.stages) {
    const device_assignment* const place = assignment_on(stage, rank, host_device_id);
    stages_.push_back({place != nullptr ? place->width : 0, stage.isolated, takes_rounds(stage)});
    if (stage.is_resident && place != nullptr) {
      engines_.push_back(stages_.size() - 1);
    }
  }
}

std::size_t core_dispatcher::cores_held(lane_id lane) const {
  if (lanes_.claims().has(lane)) {
    return lanes_.claims().partitions(lane).size();
  }
  if (lanes_.is_foreground(lane) && lanes_[lane].busy && cores_[lane].lent_to == lane) {
    return count_of(cores_[lane].gang);
  }
  return cores_.holder(lanes_[lane].partition) == lane ? 1 : 0;
}

// Keeping the index up to date.

void core_dispatcher::install(std::size_t core, lease granted, run_time now) {
  if (granted != cores_.leases().of(core)) {
    cores_.change(core, now);
    index_.unlist(core, cores_.leases().of(core));
    cores_.leases().install(core, std::move(granted));
  }
}

lease_book& core_dispatcher::review(run_time now) {
  refresh(now);
  for (std::size_t core = 0; core < cores_.size(); ++core) {
    if (!cores_.idle().contains(core) || index_.has_declined(core)) {
      cores_.change(core, now);
    }
  }
  return cores_.leases();
}

void core_dispatcher::check(run_time now) {
  refresh(now);
  cores_.check();
}

void core_dispatcher::refresh(run_time now) {
  cores_.refresh([&](std::size_t core) {
    relist(core, now);
    if (loops_.has_had_offers()) {
      flag_loops_on(core);
    }
  });
}

void core_dispatcher::relist(std::size_t core, run_time now) {
  if (cores_.idle().contains(core)) {
    unlisted_.insert(core);
    return;
  }
  const bool is_with_worker = cores_.with_workers().contains(core);
  if (!is_with_worker && !cores_.free().contains(core)) {
    return;  // Nobody will ask it before it changes again.
  }
  const lease_book& leases = cores_.leases();
  const lane_state& background = cores_.background(core);
  const grant* holding = nullptr;
  if (is_with_worker) {
    holding = workers_.refresh(core, now);
    contested_.set(core, holding == nullptr || background.busy);
  } else {
    holding = leases.live_grant(core, background.work.stage);
    bool& is_borrowed = cores_.charge(core, now).back_is_borrowed;
    is_borrowed = holding != nullptr ? holding->borrowed : is_borrowed;
  }
  const duration left = holding != nullptr ? leases.time_left(core, *holding) : duration::max();
  lapses_.set(core, left < std::chrono::seconds(1) ? now + left : never);

  index_.unlist(core, leases.of(core));
  for (const grant& next : leases.of(core)) {
    if (is_with_worker ? holding == nullptr || next.rank > holding->rank : &next == holding) {
      break;
    }
    if (leases.is_live(core, next) &&
        (!is_with_worker || workers_.may_lose_to(next, core, *holding, now))) {
      index_.list(core, next);
    }
  }
}

void core_dispatcher::list_idle_cores(std::optional<std::size_t> but) {
  const lease_book& leases = cores_.leases();
  for_each_in(unlisted_ & cores_.idle(), [&](std::size_t core) {
    if (core == but) {
      return;
    }
    unlisted_.erase(core);
    index_.unlist(core, leases.of(core));
    for (const grant& next : leases.of(core)) {
      if (leases.is_live(core, next)) {
        index_.list(core, next);
      }
    }
  });
}

void core_dispatcher::flag_loops_on(std::size_t core) {
  const lane_id front = cores_.front_lane(core);
  const lane_state& background = cores_.background(core);
  if (lanes_[front].awaits_helpers) {
    loops_.flag(front);
  }
  if (background.awaits_helpers) {
    loops_.flag(cores_[core].background);
  } else if (background.helps && lanes_[background.helped].awaits_helpers) {
    loops_.flag(background.helped);
  }
}

// What the stages want.

std::optional<node_flow::next_call> core_dispatcher::next_call(stage_id stage, run_time now) const {
  return flow_.may_have_next(stage, host_device_id) ? flow_.next(stage, host_device_id, now)
                                                    : std::nullopt;
}

std::optional<stage_demand> core_dispatcher::find_demand(stage_id stage, run_time now) {
  const stage_state& own = stages_[stage];
  if (own.in_workers) {
    return workers_.demand_of(stage, next_call(stage, now), now);
  }
  if (const auto core = first_of(cores_.parked(stage))) {
    return stage_demand{stage_demand::kind::adopt,
                        {.since = cores_.background(*core).assigned_at},
                        cores_[*core].background};
  }
  if (const auto call = next_call(stage, now)) {
    // The gang that is forming may be waiting for a replica's cores, so replicas go before it.
    if (own.width > 1 && forming_ &&
        (!own.is_replicated || stages_[forming_->stage].is_replicated)) {
      return std::nullopt;
    }
    return stage_demand{.call = *call,
                        .is_brief = is_brief_call(*call, flow_.instances(stage, host_device_id))};
  }
  if (const auto lane = loops_.first_in_need(stage)) {
    return stage_demand{stage_demand::kind::help, {.since = lanes_[*lane].assigned_at}, *lane};
  }
  return std::nullopt;
}

inline const core_dispatcher::stage_state& core_dispatcher::demand_of(stage_id stage,
                                                                      run_time now) {
  stage_state& own = stages_[stage];
  if (std::exchange(own.pass, pass_) != pass_) {
    own.wanted.reset();
    if (flow_.may_have_next(stage, host_device_id) || has_any(cores_.parked(stage)) ||
        (own.in_workers && lanes_.claims().lacks_cores(stage)) || loops_.has_unfinished(stage)) {
      update_demand(stage, now);
    }
  }
  return own;
}

void core_dispatcher::update_demand(stage_id stage, run_time now) {
  stage_state& own = stages_[stage];
  if (own.wanted = find_demand(stage, now); !own.wanted) {
    return;
  }
  const stage_demand& work = *own.wanted;
  const bool is_step = work.what == stage_demand::kind::step;
  const bool widens_step =
      work.what == stage_demand::kind::widen && !lanes_.claims().is_resident(work.other);
  own.force = work.is_brief            ? core_index::force::is_brief
              : is_step || widens_step ? core_index::force::begins
                                       : core_index::force::goes_on;
  // A wide step cannot give way, so a borrower gets only what nobody else has a use for.
  own.may_borrow = !is_step || own.in_workers || own.width == 1 ||
                   std::cmp_greater_equal(count_of(spare_cores(now)), own.width);
}

// The idle cores on which no owner could take a step.
index_set core_dispatcher::spare_cores(run_time now) {
  list_idle_cores();
  index_set spare;
  spare.assign(cores_.idle());
  for (stage_id stage = 0; stage < stages_.size(); ++stage) {
    if (has_any(spare & index_.listed(stage, false)) &&
        (next_call(stage, now) || lanes_.claims().neediest(stage, now))) {
      spare.assign(spare - index_.listed(stage, false));
    }
  }
  return spare;
}

// Finding them a core.

bool core_dispatcher::find_stages_wanting(const index_set& cores, run_time now) {
  wanting_.clear();
  for (stage_id stage = 0; stage < stages_.size(); ++stage) {
    if (has_any(cores & index_.listed(stage)) && demand_of(stage, now).wanted) {
      wanting_.push_back(stage);
    }
  }
  return !wanting_.empty();
}

// For each of those stages, it asks the cores that have such a grant for it until one accepts.
template <class Cores, class Ask>
void core_dispatcher::ask_cores(const Cores& cores, bool borrowed, Ask accepts) {
  for (const stage_id stage : wanting_) {
    const stage_state& own = stages_[stage];
    if (borrowed && !own.may_borrow) {
      continue;
    }
    first_of((cores & index_.listed(stage, borrowed)) - index_.declined(stage, own.force),
             [&](std::size_t core) {
               const bool has_accepted = accepts(core);
               if (!has_accepted) {
                 index_.decline(core, stage, own.force);
               }
               return has_accepted;
             });
  }
}

choice core_dispatcher::read_lease_of(std::size_t core, run_time now,
                                      std::optional<int> worse_rank) {
  const lane_state& background = cores_.background(core);
  const auto consider = [&](const grant& under) -> opening {
    const stage_state& own = demand_of(under.stage, now);
    if (!own.wanted || (under.borrowed && !own.may_borrow)) {
      return {};
    }
    // A worker gives way by being paused. Parked, a replica would hold up all the others.
    const bool stays_in_front =
        own.in_workers || (own.wanted->what == stage_demand::kind::step &&
                           (own.wanted->is_brief || own.width > 1 || own.is_replicated));
    return {&*own.wanted, !stays_in_front && goes_to_background(under, background, now)};
  };
  return read_lease(cores_.leases(), core, background, consider, worse_rank);
}

choice core_dispatcher::choose(std::size_t core, bool is_awake, run_time now) {
  choice option = read_lease_of(core, now);
  if (option.work != nullptr) {
    option.preference =
        preference_of(*option.under, flow_.instances(option.under->stage, host_device_id),
                      cores_.idle().contains(core), is_awake);
  } else if (option.owner_waits && cores_[core].back_is_borrowed &&
             cores_.leases().owned_grant(core, cores_.background(core).work.stage) != nullptr) {
    // Nobody who comes after a waiting owner gets the time for nothing.
    cores_.charge(core, now).back_is_borrowed = false;
    overcharged_.insert(core);
  }
  return option;
}

choice core_dispatcher::propose(std::optional<std::size_t> awake, run_time now) {
  ++pass_;
  const bool is_awake_free = awake && cores_.free().contains(*awake);
  choice best = is_awake_free ? choose(*awake, true, now) : choice();
  const auto is_enough = [&](bool borrowed, bool is_idle) {
    return best.preference >= usual_preference(borrowed, is_idle);
  };
  if (is_enough(false, true)) {
    return best;
  }
  askable_.assign(cores_.free());
  if (is_awake_free) {
    askable_.erase(*awake);
  }
  if (!has_any(askable_)) {
    return best;
  }
  list_idle_cores(awake);
  const auto accepts = [&](std::size_t core) {
    const choice option = choose(core, false, now);
    if (std::pair(option.preference, best.partition) > std::pair(best.preference, core)) {
      best = option;
    }
    return option.work != nullptr;
  };
  if (!find_stages_wanting(askable_, now)) {
    return best;
  }
  for (const bool borrowed : {false, true}) {
    if (!is_enough(borrowed, true)) {
      ask_cores(askable_ & cores_.idle(), borrowed, accepts);
    }
    if (!is_enough(borrowed, false)) {
      ask_cores(askable_ - cores_.idle(), borrowed, accepts);
    }
  }
  return best;
}

void core_dispatcher::carry_out(const choice& chosen, run_time now) {
  const stage_id stage = chosen.under->stage;
  const stage_state& own = stages_[stage];
  const stage_demand& work = *chosen.work;
  const std::size_t core = chosen.partition;
  const tenancy terms{chosen.under->borrowed, core};
  if (own.in_workers) {
    const lane_id lane = workers_.give(chosen, now);
    if (work.what == stage_demand::kind::step) {
      count_idle_cores(lanes_[lane].work, core);
    }
    return;
  }
  core_table::core& place = cores_.change(core, now);
  if (work.what == stage_demand::kind::adopt) {
    cores_.adopt(core, work.other, now);
    place.back_is_borrowed = terms.borrowed;
    return;
  }
  if (work.what == stage_demand::kind::step && own.width > 1) {
    if (forming_) {
      cores_.disband(forming_->lane, now);
    }
    forming_ = {core, stage};
    cores_.lend(core, core, terms, now);
    return;
  }
  lane_id lane = core;
  if (chosen.in_background) {
    lane = place.background;
    place.back_is_borrowed = terms.borrowed;
  } else if (work.what == stage_demand::kind::step && own.is_replicated) {
    lane = cores_.take_replica_lane(core);
    cores_.begin_visit(lane, terms.borrowed, now);
  } else {
    place.front = terms;
  }
  if (work.what == stage_demand::kind::help) {
    lanes_.begin_help(lane, work.other, loops_.add_helper(work.other), now);
  } else {
    lanes_.begin(lane, stage, work.call, now);
    count_idle_cores(lanes_[lane].work, core);
  }
}

// A stage with one instance can use more cores only by widening its step.
void core_dispatcher::count_idle_cores(step_batch& work, std::size_t own) {
  if (work.width == 1 &&
      (stages_[work.stage].is_replicated || plan_.stages[work.stage].instances == 1)) {
    list_idle_cores(own);
    askable_.assign(cores_.idle() & index_.listed(work.stage));
    askable_.erase(own);
    work.width += static_cast<int>(count_of(askable_));
  }
}

// A worker's claim has its place in the lease like any other work, and keeps a core only while
// nothing that comes before it wants that.
core_dispatcher::challenge core_dispatcher::challenge_worker(std::size_t core, run_time now) {
  const grant* const own =
      cores_.leases().live_grant(core, lanes_[*cores_[core].lent_to].work.stage);
  const bool may_lose = workers_.gives_way(core, own, now);
  if (own == nullptr) {
    return may_lose ? challenge::by_owner : challenge::none;
  }
  if (const grant* const rival = may_lose ? read_lease_of(core, now, own->rank).under : nullptr) {
    return rival->borrowed ? challenge::by_borrower : challenge::by_owner;
  }
  return workers_.owes_turn(core, *own, now) ? challenge::by_borrower : challenge::none;
}

std::optional<std::size_t> core_dispatcher::find_core_to_displace(run_time now) {
  std::optional<std::size_t> found;
  challenge strongest = challenge::none;
  const auto accepts = [&](std::size_t core) {
    const challenge by = challenge_worker(core, now);
    if (by > strongest) {
      strongest = by;
      found = core;
    }
    return by != challenge::none;
  };
  first_of(askable_ & contested_, [&](std::size_t core) {
    contested_.set(core, accepts(core));
    return found.has_value();
  });
  find_stages_wanting(askable_, now);
  if (strongest != challenge::by_owner) {
    ask_cores(askable_, false, accepts);
  }
  if (!found) {
    ask_cores(askable_, true, accepts);
  }
  return found;
}

bool core_dispatcher::displace_worker(run_time now) {
  if (!has_any(cores_.with_workers() - displaced_)) {
    return false;
  }
  askable_.assign(cores_.with_workers() - displaced_);
  const std::optional<std::size_t> core = find_core_to_displace(now);
  if (core) {
    displaced_.insert(*core);
    workers_.take(*core, now);
  }
  return core.has_value();
}

// Wide steps and loops.

bool core_dispatcher::prepare(run_time now) {
  while (lapses_.least() <= now) {
    const std::size_t core = *lapses_.first_at_most(now);
    lapses_.set(core, never);
    cores_.change(core, now);
  }
  for_each_in(overcharged_, [&](std::size_t core) { cores_.change(core, now); });
  overcharged_.clear();
  refresh(now);
  bool has_begun = workers_.serve_engines(engines_, now);
  if (forming_) {
    has_begun = grow_gang(now) || has_begun;
    refresh(now);
  }
  while (const auto lane = loops_.take_flagged()) {
    has_begun = serve_loop(*lane, now) || has_begun;
    refresh(now);
  }
  return has_begun;
}

void core_dispatcher::finish_assigning() {
  cores_.order_parking();
  displaced_.clear();
}

bool core_dispatcher::grow_gang(run_time now) {
  const lane_id lane = forming_->lane;
  const stage_id stage = forming_->stage;
  const auto call = flow_.next(stage, host_device_id, now);
  if (!call) {
    cores_.disband(lane, now);
    forming_.reset();
    return false;
  }
  std::size_t missing = stages_[stage].width - count_of(cores_[lane].gang);
  const auto enlist = [&](std::size_t core) {
    if (cores_.is_with_worker(core)) {
      workers_.take(core, now);
    }
    if (cores_.is_free(core)) {
      cores_.lend(core, lane, cores_[lane].front, now);
      --missing;
    }
    return missing == 0;
  };
  if (!first_of(spare_cores(now), enlist) &&
      !first_of(cores_.free() | workers_.yielding(), enlist)) {
    return false;
  }
  for_each_in(cores_[lane].gang, [&](std::size_t core) { cores_.change(core, now); });
  forming_.reset();
  lanes_.begin(lane, stage, *call, now);
  return true;
}

// A wide step's own cores help it without asking the lease, and a step that waits for a parked
// helper gives that helper its core.
bool core_dispatcher::serve_loop(lane_id lane, run_time now) {
  const std::size_t core = lanes_[lane].partition;
  bool has_begun = false;
  if (cores_[core].lent_to == lane) {
    first_of(cores_[core].gang - cores_.busy_in_front(), [&](std::size_t member) {
      if (!loops_.wants_help(lane)) {
        return true;
      }
      cores_.change(member, now);
      lanes_.begin_help(member, lane, loops_.add_helper(lane), now);
      has_begun = true;
      return false;
    });
    return has_begun;
  }
  const auto has_helper = [&](std::size_t each) {
    return loops_.has_offered(lane, cores_.background(each).helps.get());
  };
  const lane_id front = cores_.front_lane(core);
  if (cores_[core].lent_to || !lanes_[lane].awaits_helpers || has_helper(core) ||
      lane != (lanes_[front].busy ? front : cores_[core].background)) {
    return false;
  }
  if (const auto other = first_of(cores_.parked(lanes_[lane].work.stage), has_helper)) {
    cores_.adopt(core, cores_[*other].background, now);
  }
  return false;
}

// What the lanes report.

void core_dispatcher::release(lane_id lane, run_time now) {
  const lane_state& state = lanes_[lane];
  if (lanes_.claims().has(lane)) {
    workers_.take_all(lane, now);
    return;
  }
  cores_.change(state.partition, now);
  if (state.helps) {
    loops_.remove_helper(state.helped, state.helps.get());
  } else if (lanes_.is_replica(lane)) {
    cores_.end_visit(lane, now);
    cores_.return_replica_lane(lane);
  } else if (cores_[state.partition].lent_to == lane) {
    cores_.disband(lane, now);
  }
}

void core_dispatcher::offer(lane_id lane, std::shared_ptr<shared_loop> loop, run_time now) {
  cores_.change(lanes_[lane].partition, now);
  lanes_[lane].awaits_helpers = false;
  loops_.offer(lane, lanes_[lane].work.stage, std::move(loop));
}

void core_dispatcher::await_helpers(lane_id lane, run_time now) {
  cores_.change(lanes_[lane].partition, now);
  lanes_[lane].awaits_helpers = true;
}

void core_dispatcher::await_replicas(lane_id lane, run_time now) {
  if (lanes_.claims().has(lane)) {
    lanes_[lane].awaits_replicas = true;
    workers_.set_asleep(lane, true, now);
  } else if (lanes_.is_replica(lane)) {
    cores_.end_visit(lane, now);
    lanes_[lane].awaits_replicas = true;
  }
}

// The others may be waiting for it, so it goes on at once: beside another step, if it must.
void core_dispatcher::rejoin(lane_id lane, run_time now) {
  lane_state& state = lanes_[lane];
  const bool was_away = std::exchange(state.awaits_replicas, false);
  if (lanes_.claims().has(lane)) {
    workers_.set_asleep(lane, false, now);
  } else if (was_away) {
    refresh(now);
    const auto grant_on = [&](std::size_t core) {
      return cores_.leases().live_grant(core, state.work.stage);
    };
    const auto other =
        cores_.is_free(state.partition) ? std::nullopt : first_of(cores_.free(), grant_on);
    state.partition = other.value_or(state.partition);
    cores_.begin_visit(lane, other ? std::optional(grant_on(*other)->borrowed) : std::nullopt, now);
  }
}

}  // namespace spillway
