#include "runtime/observation/stage_profile.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "runtime/pipeline/plan.hpp"

namespace spillway {
namespace {

/// Running totals of two tallies, as the corners of a line from (0, 0).
json curve_of(tally across, tally up) {
  across.widen_to(up.shift);
  up.widen_to(across.shift);
  across.sums.resize(std::max(across.sums.size(), up.sums.size()));
  up.sums.resize(across.sums.size());
  std::vector<std::array<std::uint64_t, 2>> corners;
  std::array<std::uint64_t, 2> reached{};
  std::array<std::uint64_t, 2> slope{};
  for (std::size_t number = 0; number < across.sums.size(); ++number) {
    const std::array move{across.sums[number], up.sums[number]};
    if (move[0] + move[1] == 0) {
      continue;
    }
    if (!corners.empty() && move[0] * slope[1] == move[1] * slope[0]) {
      corners.pop_back();
    }
    corners.push_back(reached = {reached[0] + move[0], reached[1] + move[1]});
    slope = move;
  }
  return corners;
}

json describe_effort(const stage_profile::effort& spent) {
  return {{"count", spent.count}, {"seconds", to_seconds(spent.time)}};
}

}  // namespace

void stage_profile::merge(const stage_profile& other) {
  for (const auto kind :
       {&stage_profile::starts, &stage_profile::steps, &stage_profile::finishes}) {
    (this->*kind).count += (other.*kind).count;
    (this->*kind).time += (other.*kind).time;
  }
  in_loops += other.in_loops;
  sleeps += other.sleeps;
  step_times.merge(other.step_times);
  step_order.merge(other.step_order);
  advances.merge(other.advances);
  outputs.resize(std::max(outputs.size(), other.outputs.size()));
  for (std::size_t number = 0; number < other.outputs.size(); ++number) {
    outputs[number].tasks.merge(other.outputs[number].tasks);
    outputs[number].at_finish += other.outputs[number].at_finish;
    outputs[number].bytes += other.outputs[number].bytes;
  }
  due.merge(other.due);
  busy.merge(other.busy);
}

json describe_profile(const stage_profile& profile, const planned_stage& stage) {
  json described{{"starts", describe_effort(profile.starts)},
                 {"steps", describe_effort(profile.steps)},
                 {"finishes", describe_effort(profile.finishes)},
                 {"parallel_seconds", to_seconds(profile.in_loops)},
                 {"step_ms", percentiles_of(profile.step_times)},
                 {"outputs", json::object()}};
  for (std::size_t number = 0; number < std::min(stage.outputs.size(), profile.outputs.size());
       ++number) {
    const auto& [tasks, at_finish, bytes] = profile.outputs[number];
    described["outputs"][stage.outputs[number].name] = {
        {"tasks", curve_of(profile.advances, tasks)}, {"at_finish", at_finish}, {"bytes", bytes}};
  }
  // Only if the steps were few, and all on one node. Those of batches differ by the batches' sizes.
  if (stage.batch == 1 && profile.step_order.sums.size() == profile.steps.count &&
      profile.step_order.shift == 0) {
    described["each_step_ns"] = profile.step_order.sums;
  }
  if (profile.sleeps > 0) {
    described["due"] = {{"stretch_seconds", static_cast<double>(profile.due.stretch()) / 1e9},
                        {"tasks", profile.due.sums}};
  }
  return described;
}

json percentiles_of(const latency_histogram& times) {
  json all = json::array();
  for (int percent = 0; percent < 100 && !times.buckets.empty(); ++percent) {
    all.push_back(static_cast<double>(times.quantile((percent + 0.5) / 100).count()) / 1e6);
  }
  return all;
}

}  // namespace spillway
