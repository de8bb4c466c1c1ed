#include "runtime/scheduling/worker_cores.hpp"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {
using namespace std::chrono_literals;

/// A step that no grant allows any more may still end, if it does so within this.
constexpr duration longest_overrun = 50ms;

}  // namespace

std::optional<stage_demand> worker_cores::demand_of(stage_id stage,
                                                    const std::optional<node_flow::next_call>& call,
                                                    run_time now) const {
  const std::optional<lane_id> needy = claims_.neediest(stage, now);
  const bool can_wait = !needy || (claims_.is_resident(*needy) && !claims_.is_overdue(*needy, now));
  if (call && can_wait) {
    return stage_demand{.call = *call};
  }
  if (!needy) {
    return std::nullopt;
  }
  return stage_demand{
      stage_demand::kind::widen, {.since = can_wait ? now : lanes_[*needy].assigned_at}, *needy};
}

lane_id worker_cores::give(const choice& chosen, run_time now) {
  const stage_id stage = chosen.under->stage;
  const bool begins = chosen.work->what == stage_demand::kind::step;
  const lane_id lane = begins ? claims_.open_step(stage, width_of(stage), now) : chosen.work->other;
  cores_.lend(chosen.partition, lane, {chosen.under->borrowed, chosen.partition}, now);
  claims_.give(lane, chosen.partition, now);
  if (begins) {
    lanes_.move(lane, host_device_id, chosen.partition);
    lanes_.begin(lane, stage, chosen.work->call, now);
  } else {
    lanes_.order(lane_order::kind::confine, lane);
  }
  return lane;
}

bool worker_cores::serve_engines(std::span<const stage_id> stages, run_time now) {
  bool has_begun = false;
  for (const stage_id stage : stages) {
    if (const auto call = flow_.next(stage, host_device_id, now);
        call && call->call != step_batch::call::start) {
      const lane_id lane = claims_.open_step(stage, 0, now);
      lanes_[lane].device = host_device_id;
      lanes_.begin(lane, stage, *call, now);
      has_begun = true;
    }
  }
  return has_begun;
}

void worker_cores::take(std::size_t core, run_time now) {
  const lane_id lane = *std::exchange(cores_.change(core, now).lent_to, std::nullopt);
  claims_.take(lane, core, now);
  lanes_.order(lane_order::kind::confine, lane);
}

void worker_cores::take_all(lane_id lane, run_time now) {
  for (const std::size_t core : claims_.partitions(lane)) {
    cores_.change(core, now).lent_to.reset();
  }
}

const grant* worker_cores::refresh(std::size_t core, run_time now) {
  core_table::core& place = cores_.charge(core, now);
  const grant* const own = cores_.leases().live_grant(core, lanes_[*place.lent_to].work.stage);
  const bool may_lose = gives_way(core, own, now);
  yielding_.set(core, may_lose);
  // A step that overruns what its stage owns, and need not give way, is still paid for from that.
  if (own != nullptr) {
    place.front.borrowed = own->borrowed && (may_lose || place.front.borrowed);
  }
  return own;
}

bool worker_cores::gives_way(std::size_t core, const grant* own, run_time now) const {
  const lane_id lane = *cores_[core].lent_to;
  if (claims_.is_resident(lane)) {
    return true;
  }
  const duration age = now - lanes_[lane].assigned_at;
  if (own == nullptr) {
    return age > longest_overrun;
  }
  return own->yields &&
         (age > 5 * step_batch_length || lanes_[lane].work.begins_with == step_batch::call::start ||
          !has_short_steps(flow_.instances(own->stage, host_device_id)));
}

bool worker_cores::owes_turn(std::size_t core, const grant& own, run_time now) const {
  const lane_id lane = *cores_[core].lent_to;
  const bool has_had_turn = claims_.has_had_turn(lane, now);
  const bool yields_to_steps = claims_.yields_to_steps(lane, now);
  const auto is_due = [&](const grant& peer) {
    if (peer.rank != own.rank || cores_.leases().live_grant(core, peer.stage) == nullptr) {
      return false;
    }
    const auto needy = claims_.neediest(peer.stage, now);
    return (needy && ((has_had_turn && claims_.is_overdue(*needy, now)) ||
                      (yields_to_steps && !claims_.is_resident(*needy)))) ||
           (yields_to_steps && flow_.next(peer.stage, host_device_id, now));
  };
  return (has_had_turn || yields_to_steps) && std::ranges::any_of(cores_.leases().of(core), is_due);
}

// Borrowed cores go first.
void worker_cores::trim(lane_id lane, run_time now) {
  const std::vector<std::size_t>& held = claims_.partitions(lane);
  if (std::ssize(held) <= claims_.demand(lane)) {
    return;
  }
  std::vector<std::size_t> surplus = held;
  std::ranges::stable_partition(surplus,
                                [&](std::size_t core) { return cores_[core].front.borrowed; });
  surplus.resize(held.size() - claims_.demand(lane));
  for (const std::size_t core : surplus) {
    take(core, now);
  }
}

void worker_cores::widen(lane_id lane, int cores, run_time now) {
  claims_.set_wanted(lane, std::max(cores, width_of(lanes_[lane].work.stage)), now);
  trim(lane, now);
  lanes_.order(lane_order::kind::confine, lane);
}

void worker_cores::set_asleep(lane_id lane, bool asleep, run_time now) {
  const int before = claims_.demand(lane);
  claims_.set_asleep(lane, asleep || lanes_[lane].awaits_replicas, now);
  trim(lane, now);
  if (claims_.demand(lane) != before) {
    lanes_.order(lane_order::kind::confine, lane);
  }
}

std::optional<lane_id> worker_cores::open_resident(stage_id stage, int cores, run_time now) {
  const std::optional<lane_id> lane = claims_.open_resident(stage, cores, now);
  if (lane) {
    lanes_.occupy(*lane, now);
    lanes_[*lane].work.stage = stage;
    lanes_.order(lane_order::kind::confine, *lane);
  }
  return lane;
}

void worker_cores::resize_resident(lane_id lane, int cores, run_time now) {
  claims_.set_wanted(lane, cores, now);
  trim(lane, now);
  lanes_.order(lane_order::kind::confine, lane);
  if (cores == 0) {
    lanes_[lane].busy = false;
    claims_.close(lane);
  }
}

occupancy worker_cores::take_occupancy(lane_id resident, std::optional<lane_id> step,
                                       run_time now) {
  for (const std::size_t core : claims_.partitions(resident)) {
    cores_.charge(core, now);
  }
  const occupancy held = std::exchange(lanes_[resident].held, {});
  if (!step) {
    return held;
  }
  lanes_[*step].held.total += held.total;
  lanes_[*step].held.borrowed += held.borrowed;
  return {};
}

}  // namespace spillway
