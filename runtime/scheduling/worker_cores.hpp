#pragma once

#include <span>

#include "runtime/scheduling/choice.hpp"
#include "runtime/scheduling/core_table.hpp"

namespace spillway {

/// Moves cores to and from workers' claims, and knows which claims must give way.
class worker_cores {
 public:
  worker_cores(const node_flow& flow, lane_table& lanes, core_table& cores)
      : flow_(flow), lanes_(lanes), claims_(lanes.claims()), cores_(cores) {}

  /// For a stage in workers. `call` is the step that it could begin.
  [[nodiscard]] std::optional<stage_demand> demand_of(
      stage_id stage, const std::optional<node_flow::next_call>& call, run_time now) const;
  /// Returns the lane that has got the core.
  lane_id give(const choice& chosen, run_time now);
  /// Begins the calls of resident stages, which need no core once they have started.
  bool serve_engines(std::span<const stage_id> stages, run_time now);
  void take(std::size_t core, run_time now);
  /// The lane's step has ended.
  void take_all(lane_id lane, run_time now);

  /// For a worker's core that has changed. Returns the worker's place in the lease, if it has one.
  const grant* refresh(std::size_t core, run_time now);
  /// The cores whose workers can be made to give way.
  [[nodiscard]] auto yielding() const { return yielding_ & cores_.with_workers(); }
  /// `own` is the place in the lease of the worker that has the core, if it has one.
  [[nodiscard]] bool gives_way(std::size_t core, const grant* own, run_time now) const;
  /// False if no work under `rival`, which ranks no lower, could take the core before the next
  /// review.
  [[nodiscard]] bool may_lose_to(const grant& rival, std::size_t core, const grant& own,
                                 run_time now) const {
    const lane_id lane = *cores_[core].lent_to;
    return claims_.is_resident(lane) ||
           (rival.rank < own.rank ? own.yields : claims_.has_had_turn(lane, now));
  }
  /// Whether it is time to pass the core to other work of the same rank.
  [[nodiscard]] bool owes_turn(std::size_t core, const grant& own, run_time now) const;

  // As the dispatcher's.
  void widen(lane_id lane, int cores, run_time now);
  void set_asleep(lane_id lane, bool asleep, run_time now);
  std::optional<lane_id> open_resident(stage_id stage, int cores, run_time now);
  void resize_resident(lane_id lane, int cores, run_time now);
  occupancy take_occupancy(lane_id resident, std::optional<lane_id> step, run_time now);

 private:
  [[nodiscard]] int width_of(stage_id stage) const {
    return flow_.instances(stage, host_device_id).width();
  }
  void trim(lane_id lane, run_time now);

  const node_flow& flow_;
  lane_table& lanes_;
  worker_claims& claims_;
  core_table& cores_;
  index_set yielding_;
};

}  // namespace spillway
