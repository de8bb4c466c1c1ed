// The part of the dispatcher that runs steps over several GPUs.
//
// A group whose turn has come claims its GPUs, and takes them all at once when their foregrounds
// are free. Until then it holds nothing: others go on there in the background, where its step will
// displace them. Claims are worked out afresh each time and served in one order, so no two groups
// can wait for each other.
#include <algorithm>
#include <ranges>
#include <utility>

#include "runtime/pipeline/replica_places.hpp"
#include "runtime/scheduling/dispatcher.hpp"

namespace spillway {
namespace {
using namespace std::chrono_literals;

/// Stages with deadlines on a group's GPUs may never all pause together, so it lets them go first
/// only until it is this far behind its share.
constexpr duration longest_deference = 150ms;
/// Several groups may between them never leave a GPU unclaimed, so replicas wait only this long.
constexpr duration replica_patience = 100ms;

}  // namespace

void dispatcher::form_groups(int rank) {
  for (stage_id stage = 0; stage < plan_.stages.size(); ++stage) {
    for (const seat& place : plan_.stages[stage].seats[rank]) {
      if (place.with_devices.empty()) {
        continue;
      }
      gpu_group& group = groups_.emplace_back(
          gpu_group{stage, {place.device}, {}, place.guaranteed / place.width});
      group.devices.insert(group.devices.end(), place.with_devices.begin(),
                           place.with_devices.end());
      for (const device_id id : group.devices) {
        devices_[id].groups[stage] = &group;
        for (std::size_t partition = devices_[id].first; partition < devices_[id].end;
             ++partition) {
          group.partitions.push_back(partition);
        }
      }
    }
  }
}

std::span<const device_id> dispatcher::other_gpus(lane_id lane) const {
  const gpu_group* group = lanes_[lane].group;
  return group != nullptr ? std::span(group->devices).subspan(1) : std::span<const device_id>();
}

device_id dispatcher::home_of(stage_id stage, device_id device) const {
  const gpu_group* group = devices_[device].groups[stage];
  return group != nullptr ? group->devices.front() : device;
}

// A step is within the stage's share only if every partition's lease says so.
std::optional<dispatcher::claim> dispatcher::claim_of(const gpu_group& group, run_time now) const {
  const auto call = flow_.next(group.stage, group.devices.front(), now);
  if (!call) {
    return std::nullopt;
  }
  duration owed = duration::max();
  for (const std::size_t partition : group.partitions) {
    const partition_state& place = partitions_[partition];
    const auto owned = std::ranges::find_if(place.granted, [&](const grant& each) {
      return each.stage == group.stage && !each.borrowed;
    });
    owed = std::min(
        owed, owned == place.granted.end() ? 0ns : owned->owned_limit - place.owned[group.stage]);
  }
  claim wanted{claim::right::borrowed, &group, *call};
  if (owed > scaled(longest_deference, group.fraction)) {
    wanted.by = claim::right::overdue;
  } else if (owed > 0ns) {
    wanted.by =
        plan_.stages[group.stage].deadline ? claim::right::has_deadline : claim::right::owned;
  }
  const bool waits = std::ranges::any_of(
      group.partitions, [&](std::size_t partition) { return stands_back(wanted, partition, now); });
  return waits ? std::nullopt : std::optional(wanted);
}

// Each GPU puts its owners in an order of its own, so a group that waited to be first on all might
// wait for ever. Within its share it therefore stands back only for deadlines.
bool dispatcher::stands_back(const claim& wanted, std::size_t partition, run_time now) const {
  const partition_state& place = partitions_[partition];
  const auto is_live = [&](const grant& each) {
    return place.owned[each.stage] < each.owned_limit;
  };
  const auto own = std::ranges::find_if(place.granted, [&](const grant& each) {
    return each.stage == wanted.group->stage && is_live(each);
  });
  if (own == place.granted.end()) {
    return true;
  }
  return std::ranges::any_of(place.granted, [&](const grant& other) {
    if (other.rank > own->rank || !is_live(other) ||
        devices_[place.device].groups[other.stage] != nullptr) {
      return false;
    }
    if (other.rank == own->rank) {
      const lane_state& behind = lanes_[place.background];
      const auto call = flow_.next(other.stage, place.device, now);
      return (call && call->since < wanted.call.since) ||
             (behind.busy && behind.work.stage == other.stage &&
              behind.assigned_at < wanted.call.since);
    }
    const bool comes_first =
        wanted.by == claim::right::borrowed ||
        (wanted.by != claim::right::overdue && plan_.stages[other.stage].deadline);
    return comes_first && has_work(other.stage, place.device, now);
  });
}

// By the cost of earlier steps, and the claims that come before.
run_time dispatcher::expected_free(const gpu_group& group, run_time now) const {
  run_time latest = now;
  for (const std::size_t partition : group.partitions) {
    latest = std::max(latest, devices_[partitions_[partition].device].claimed_for.value_or(now));
    const std::optional<lane_id> lane = partitions_[partition].lent_to;
    if (!lane || !lanes_[*lane].busy) {
      continue;
    }
    const lane_state& running = lanes_[*lane];
    const device_state& device = devices_[running.work.device];
    const duration cost = flow_.instances(running.work.stage, running.work.device).step_cost();
    latest = std::max(
        latest, running.assigned_at + scaled(cost, static_cast<double>(device.end - device.first) /
                                                       static_cast<double>(running.spread.count)));
  }
  return latest;
}

// A later claim may fill the time until the earlier ones have their other GPUs.
bool dispatcher::may_begin(const gpu_group& group, run_time now) const {
  const duration cost = flow_.instances(group.stage, group.devices.front()).step_cost();
  return std::ranges::all_of(group.partitions, [&](std::size_t partition) {
    const partition_state& place = partitions_[partition];
    const std::optional<run_time> claimed_for = devices_[place.device].claimed_for;
    return is_free(partition) && !is_starved(place.background, now) &&
           (!claimed_for || (cost > 0ns && now + cost <= *claimed_for));
  });
}

// A claim may be waiting for a replica that waits for this one, directly or by way of other nodes.
// Letting pass only those that come before a running one, by stage and then by round, breaks every
// such cycle and still lets the GPUs empty.
bool dispatcher::may_pass_claim(const choice& option, run_time now) const {
  const stage_id stage = option.under->stage;
  if (!takes_rounds(plan_.stages[stage])) {
    return false;
  }
  std::optional<std::pair<stage_id, std::size_t>> last_running;
  for (const partition_state& place : partitions_) {
    const device_state& device = devices_[place.device];
    if (device.claimed_for && place.lent_to && lanes_[*place.lent_to].busy) {
      if (const stage_id running = lanes_[*place.lent_to].work.stage;
          takes_rounds(plan_.stages[running])) {
        last_running = std::max(last_running, {{running, device.rounds[running]}});
      }
    }
  }
  if (!last_running) {
    return now - option.call.since > replica_patience;
  }
  const std::pair own(stage, devices_[partitions_[option.partition].device].rounds[stage]);
  return own < *last_running || (own == *last_running && !begins_round(option.call.call));
}

// In the background, which is no place for a replica, nor for collecting partitions.
bool dispatcher::may_run_under_claim(const choice& option) const {
  const stage_id stage = option.under->stage;
  const device_state& device = devices_[partitions_[option.partition].device];
  return !takes_rounds(plan_.stages[stage]) &&
         (device.widths[stage] == 1 ||
          std::ranges::all_of(std::views::iota(device.first, device.end),
                              [&](std::size_t partition) { return is_idle(partition); }));
}

// Begins the first claim that can be met, and then returns true. Those before it mark their GPUs.
bool dispatcher::serve_claims(run_time now, std::vector<order>& orders) {
  std::vector<claim> claims;
  for (const gpu_group& group : groups_) {
    for (const device_id id : group.devices) {
      devices_[id].claimed_for.reset();
    }
    if (const auto wanted = claim_of(group, now)) {
      claims.push_back(*wanted);
    }
  }
  std::ranges::stable_sort(claims, {},
                           [](const claim& each) { return std::pair(each.by, each.call.since); });
  for (const claim& next : claims) {
    const gpu_group& group = *next.group;
    if (may_begin(group, now)) {
      begin_group(next, now, orders);
      return true;
    }
    const run_time expected = expected_free(group, now);
    for (const device_id id : group.devices) {
      devices_[id].claimed_for = devices_[id].claimed_for.value_or(expected);
    }
  }
  return false;
}

void dispatcher::begin_group(const claim& granted, run_time now, std::vector<order>& orders) {
  const gpu_group& group = *granted.group;
  const device_state& home = devices_[group.devices.front()];
  const lane_id lane = home.first;
  for (const std::size_t partition : group.partitions) {
    partitions_[partition].lent_to = lane;
    partitions_[partition].front = {granted.by == claim::right::borrowed, partition};
  }
  lanes_[lane].group = &group;
  lanes_[lane].spread = {0, home.end - home.first};
  flow_.begin(group.stage, granted.call, now, lanes_[lane].work);
  begin(lane, now, orders);
}

}  // namespace spillway
