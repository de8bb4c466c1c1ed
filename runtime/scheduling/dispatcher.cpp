#include "runtime/scheduling/dispatcher.hpp"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {
using namespace std::chrono_literals;

/// Steps shorter than this give way soon enough by ending.
constexpr duration short_step = 500us;
/// An owner that should run in the background waits this long for a step that is there already.
constexpr duration background_patience = 30ms;
/// The background is avoided for this long after the last sign of other programs on the cores.
constexpr duration crowded_span = 1s;

}  // namespace

dispatcher::dispatcher(const plan& planned, int rank, node_flow& flow)
    : plan_(planned),
      flow_(flow),
      partitions_(planned.cluster.cores[rank]),
      served_(planned.stages.size()) {
  for (stage_id stage = 0; stage < planned.stages.size(); ++stage) {
    if (!planned.stages[stage].takes_partition() && planned.stages[stage].runs_on(rank)) {
      waiting_stages_.push_back(stage);
    }
  }
  lanes_.resize(2 * partitions_.size() + waiting_stages_.size());
  for (std::size_t partition = 0; partition < partitions_.size(); ++partition) {
    partitions_[partition].owned.resize(planned.stages.size());
    partitions_[partition].background = partitions_.size() + partition;
    lanes_[partition].partition = partition;
    lanes_[partitions_.size() + partition].partition = partition;
  }
}

bool dispatcher::is_background(lane_id lane) const {
  return lane >= partitions_.size() && lane < 2 * partitions_.size();
}

std::optional<stage_id> dispatcher::waiting_stage(lane_id lane) const {
  if (lane < 2 * partitions_.size()) {
    return std::nullopt;
  }
  return waiting_stages_[lane - 2 * partitions_.size()];
}

// The lane that the partition's time goes to.
std::optional<lane_id> dispatcher::holder(std::size_t partition) const {
  const partition_state& state = partitions_[partition];
  if (state.lent_to && lanes_[*state.lent_to].busy) {
    return state.lent_to;
  }
  const bool background_busy = lanes_[state.background].busy;
  if (lanes_[partition].busy && !(lanes_[partition].awaits_helpers && background_busy)) {
    return partition;
  }
  return background_busy ? std::optional(state.background) : std::nullopt;
}

bool dispatcher::is_parked(lane_id lane) const {
  return is_background(lane) && lanes_[lane].busy && holder(lanes_[lane].partition) != lane;
}

bool dispatcher::is_free(std::size_t partition) const {
  return !lanes_[partition].busy && !partitions_[partition].lent_to;
}

bool dispatcher::is_idle(std::size_t partition) const {
  return is_free(partition) && !lanes_[partitions_[partition].background].busy;
}

bool dispatcher::is_short(stage_id stage) const {
  const duration cost = flow_.instances(stage).step_cost();
  return cost > 0ns && cost < short_step;
}

bool dispatcher::wants_help(lane_id lane) const {
  const auto& loop = lanes_[lane].offered;
  return loop && loop->unclaimed() >
                     static_cast<std::size_t>(std::ranges::count(lanes_, loop, &lane_state::helps));
}

void dispatcher::charge(run_time now) {
  const duration passed = now - std::exchange(charged_until_, now);
  for (std::size_t partition = 0; passed > 0ns && partition < partitions_.size(); ++partition) {
    if (const auto lane = holder(partition)) {
      lane_state& state = lanes_[*lane];
      state.held.total += passed;
      served_[state.work.stage] += passed;
      (state.borrowed ? state.held.borrowed
                      : partitions_[state.partition].owned[state.work.stage]) += passed;
    }
  }
}

duration dispatcher::held(lane_id lane, run_time now) {
  charge(now);
  return lanes_[lane].held.total;
}

void dispatcher::install(std::size_t partition, lease granted) {
  partitions_[partition].granted = std::move(granted);
}

void dispatcher::assign(run_time now, std::optional<lane_id> awake, std::vector<order>& orders) {
  charge(now);
  // Each start frees room in a queue, which may let another stage go on.
  for (bool again = true; again;) {
    const std::size_t before = orders.size();
    for (lane_id lane = 2 * partitions_.size(); lane < lanes_.size(); ++lane) {
      const stage_id stage = *waiting_stage(lane);
      if (const auto call = lanes_[lane].busy ? std::nullopt : flow_.next(stage, now)) {
        flow_.begin(stage, *call, now, lanes_[lane].work);
        begin(lane, false, now, orders);
      }
    }
    grow_gang(now, orders);
    serve_loops(now, orders);
    std::optional<choice> best;
    for (std::size_t partition = 0; partition < partitions_.size(); ++partition) {
      const auto option = is_free(partition) ? choose(partition, now) : std::nullopt;
      if (option && (!best || preference(*option, awake) > preference(*best, awake))) {
        best = option;
      }
    }
    if (best) {
      carry_out(*best, now, orders);
    }
    again = best || orders.size() > before || flow_.exchange(now);
  }
}

int dispatcher::preference(const choice& option, std::optional<lane_id> awake) const {
  const bool needs_no_waking = awake == option.partition;
  // Waking another lane takes longer than a short step does.
  return (needs_no_waking && is_short(option.under->stage) ? 8 : 0) +
         (option.under->borrowed ? 0 : 4) + (is_idle(option.partition) ? 2 : 0) +
         (needs_no_waking ? 1 : 0);
}

// A step in the background has its place in the lease like any other work: on reaching it, the
// foreground holds back. That is what lets a parked step end in bounded time.
std::optional<dispatcher::choice> dispatcher::choose(std::size_t partition, run_time now) {
  const partition_state& state = partitions_[partition];
  lane_state& background = lanes_[state.background];
  std::optional<choice> best;
  for (const grant& next : state.granted) {
    if (best && next.rank != best->under->rank) {
      break;
    }
    if (state.owned[next.stage] >= next.owned_limit) {
      continue;
    }
    if (background.busy && background.work.stage == next.stage) {
      background.borrowed = next.borrowed;
      break;
    }
    const auto option = consider(partition, next, now);
    if (option && option->in_background && background.busy) {
      if (next.borrowed) {
        continue;
      }
      // An owner waits for that step to end, and nobody behind it gets the time for nothing.
      background.borrowed = std::ranges::none_of(state.granted, [&](const grant& each) {
        return each.stage == background.work.stage && !each.borrowed;
      });
      break;
    }
    if (option && (!best || option->since < best->since)) {
      best = option;
    }
  }
  return best;
}

std::optional<dispatcher::choice> dispatcher::consider(std::size_t partition, const grant& under,
                                                       run_time now) const {
  // A step that is in the background already is left to end. Only an owner loses patience with it,
  // and then adopts in exchange, or starts in the foreground, where it cannot give way.
  const lane_state& background = lanes_[partitions_[partition].background];
  const bool by_background =
      !background.busy || under.borrowed || now - background.assigned_at < background_patience;
  for (const partition_state& other : partitions_) {
    const lane_state& parked = lanes_[other.background];
    if (parked.busy && parked.work.stage == under.stage && !parked.awaits_helpers &&
        is_parked(other.background)) {
      return choice{choice::kind::adopt,          partition,        &under,
                    parked.assigned_at,           other.background, {},
                    by_background && under.yields};
    }
  }
  std::optional<choice> option = find_work(partition, under, now);
  if (!option) {
    return std::nullopt;
  }
  const int width = plan_.stages[under.stage].width;
  if (width > 1 && option->what == choice::kind::step) {
    // A wide step cannot give way, so a borrower gets only what nobody else has a use for.
    int idle = 0;
    for (std::size_t each = 0; each < partitions_.size(); ++each) {
      idle += is_idle(each) && (each == partition || !is_wanted(each, now)) ? 1 : 0;
    }
    return !gathering_ && (!under.borrowed || idle >= width) ? option : std::nullopt;
  }
  const bool brief = option->what == choice::kind::step &&
                     option->call.call != stint::call::start && is_short(under.stage);
  option->in_background = by_background && under.yields && !brief && now >= background_from_;
  return option;
}

// Whether one of the partition's owners could take a step on it.
bool dispatcher::is_wanted(std::size_t partition, run_time now) const {
  const partition_state& state = partitions_[partition];
  return std::ranges::any_of(state.granted, [&](const grant& each) {
    return !each.borrowed && state.owned[each.stage] < each.owned_limit &&
           flow_.next(each.stage, now);
  });
}

std::optional<dispatcher::choice> dispatcher::find_work(std::size_t partition, const grant& under,
                                                        run_time now) const {
  if (const auto call = flow_.next(under.stage, now)) {
    return choice{choice::kind::step, partition, &under, call->since, 0, *call};
  }
  for (lane_id lane = 0; offers_ > 0 && lane < 2 * partitions_.size(); ++lane) {
    if (lanes_[lane].work.stage == under.stage && wants_help(lane)) {
      return choice{choice::kind::help, partition, &under, lanes_[lane].assigned_at, lane};
    }
  }
  return std::nullopt;
}

void dispatcher::carry_out(const choice& chosen, run_time now, std::vector<order>& orders) {
  const stage_id stage = chosen.under->stage;
  const bool borrowed = chosen.under->borrowed;
  const lane_id lane =
      chosen.in_background ? partitions_[chosen.partition].background : chosen.partition;
  if (chosen.what == choice::kind::adopt) {
    adopt(chosen.partition, chosen.other, orders);
  } else if (chosen.what == choice::kind::help) {
    begin_help(lane, chosen.other, borrowed, now, orders);
  } else if (plan_.stages[stage].width > 1) {
    gathering_ = gang{lane, stage, borrowed};
    partitions_[chosen.partition].lent_to = lane;
  } else {
    stint& work = lanes_[lane].work;
    flow_.begin(stage, chosen.call, now, work);
    begin(lane, borrowed, now, orders);
    // A stage with one instance can use more partitions only by widening its step.
    for (std::size_t other = 0; plan_.stages[stage].instances == 1 && other < partitions_.size();
         ++other) {
      const lease& granted = partitions_[other].granted;
      work.width += is_idle(other) && std::ranges::count(granted, stage, &grant::stage) > 0 ? 1 : 0;
    }
  }
}

void dispatcher::begin(lane_id lane, bool borrowed, run_time now, std::vector<order>& orders) {
  lane_state& state = lanes_[lane];
  state.busy = true;
  state.borrowed = borrowed;
  state.held = {};
  state.assigned_at = now;
  orders.push_back({order::kind::begin, lane});
}

void dispatcher::begin_help(lane_id lane, lane_id leader, bool borrowed, run_time now,
                            std::vector<order>& orders) {
  lanes_[lane].helps = lanes_[leader].offered;
  lanes_[lane].work.stage = lanes_[leader].work.stage;
  lanes_[lane].work.outcome = {};
  begin(lane, borrowed, now, orders);
}

void dispatcher::adopt(std::size_t partition, lane_id parked, std::vector<order>& orders) {
  const lane_id displaced = partitions_[partition].background;
  std::swap(partitions_[partition].background, partitions_[lanes_[parked].partition].background);
  std::swap(lanes_[parked].partition, lanes_[displaced].partition);
  orders.push_back({order::kind::move, parked});
  orders.push_back({order::kind::move, displaced});
}

void dispatcher::grow_gang(run_time now, std::vector<order>& orders) {
  if (!gathering_) {
    return;
  }
  const gang forming = *gathering_;
  const auto call = flow_.next(forming.stage, now);
  if (!call) {
    dismiss_gang(forming.leader);
    gathering_.reset();
    return;
  }
  auto missing =
      plan_.stages[forming.stage].width -
      std::ranges::count(partitions_, std::optional(forming.leader), &partition_state::lent_to);
  for (const bool disturbing : {false, true}) {
    for (std::size_t partition = 0; missing > 0 && partition < partitions_.size(); ++partition) {
      if (disturbing ? is_free(partition) : is_idle(partition) && !is_wanted(partition, now)) {
        partitions_[partition].lent_to = forming.leader;
        --missing;
      }
    }
  }
  if (missing == 0) {
    gathering_.reset();
    flow_.begin(forming.stage, *call, now, lanes_[forming.leader].work);
    begin(forming.leader, forming.borrowed, now, orders);
  }
}

void dispatcher::dismiss_gang(lane_id leader) {
  for (partition_state& partition : partitions_) {
    if (partition.lent_to == leader) {
      partition.lent_to.reset();
    }
  }
}

// A wide step's own partitions help it without asking the lease, and a step that waits for a parked
// helper gives that helper its partition.
void dispatcher::serve_loops(run_time now, std::vector<order>& orders) {
  for (std::size_t partition = 0; offers_ > 0 && partition < partitions_.size(); ++partition) {
    const auto leader = partitions_[partition].lent_to;
    if (leader && !lanes_[partition].busy && wants_help(*leader)) {
      begin_help(partition, *leader, lanes_[*leader].borrowed, now, orders);
    }
    const lane_id background = partitions_[partition].background;
    const lane_state& first = lanes_[lanes_[partition].busy ? partition : background];
    if (leader || !first.awaits_helpers || lanes_[background].helps == first.offered) {
      continue;
    }
    for (const partition_state& other : partitions_) {
      if (lanes_[other.background].helps == first.offered && is_parked(other.background)) {
        adopt(partition, other.background, orders);
        break;
      }
    }
  }
}

void dispatcher::release(lane_id lane, run_time now) {
  charge(now);
  lane_state& state = lanes_[lane];
  const stint::ending& outcome = state.work.outcome;
  const duration elapsed = outcome.ended - outcome.began;
  state.busy = false;
  if (waiting_stage(lane)) {
    state.held.total = elapsed;
  } else if (!is_background(lane) && now < background_from_ && elapsed > 2ms &&
             outcome.busy < scaled(elapsed, 0.7)) {
    avoid_background(now);
  }
  if (std::exchange(state.helps, nullptr)) {
    flow_.account(state.work.stage, outcome.busy, state.held);
    return;
  }
  dismiss_gang(lane);
  flow_.settle(state.work, state.held, now);
}

bool dispatcher::review(run_time now) {
  bool active = recall_overdue(now);
  flow_.review();
  for (stage_id stage = 0; !active && stage < plan_.stages.size(); ++stage) {
    active = plan_.stages[stage].takes_partition() && has_work(stage, now);
  }
  return active;
}

bool dispatcher::has_work(stage_id stage, run_time now) const {
  return flow_.instances(stage).running() > 0 || flow_.next(stage, now);
}

// Cuts short the stints that have met a long step. True if any may need it later.
bool dispatcher::recall_overdue(run_time now) {
  bool pending = false;
  for (lane_state& lane : lanes_) {
    if (!lane.busy || lane.helps || lane.work.recalled || lane.work.most_steps == 1) {
      continue;
    }
    const bool overdue = now - lane.assigned_at > 5 * stint_length;
    if (overdue && lane.work.recall_mutex.try_lock()) {
      const std::scoped_lock lock(std::adopt_lock, lane.work.recall_mutex);
      flow_.recall(lane.work, now);
    } else {
      pending = true;
    }
  }
  return pending;
}

void dispatcher::offer(lane_id lane, std::shared_ptr<shared_loop> loop, run_time now) {
  charge(now);
  offers_ = loop ? offers_ + 1 : offers_ - 1;
  lanes_[lane].offered = std::move(loop);
  lanes_[lane].awaits_helpers = false;
}

void dispatcher::await_helpers(lane_id lane, run_time now) {
  charge(now);
  lanes_[lane].awaits_helpers = true;
}

void dispatcher::avoid_background(run_time now) {
  background_from_ = std::max(background_from_, now + crowded_span);
}

node_load dispatcher::load(run_time now) {
  charge(now);
  node_load result{.now = now};
  for (stage_id stage = 0; stage < plan_.stages.size(); ++stage) {
    result.stages.push_back({.finished = flow_.is_finished(stage),
                             .has_work = has_work(stage, now),
                             .step_cost = flow_.instances(stage).step_cost(),
                             .served = served_[stage]});
  }
  for (const partition_state& partition : partitions_) {
    result.owned.push_back(partition.owned);
  }
  return result;
}

}  // namespace spillway
