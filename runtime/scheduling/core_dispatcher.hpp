#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/base/min_tree.hpp"
#include "runtime/scheduling/choice.hpp"
#include "runtime/scheduling/core_index.hpp"
#include "runtime/scheduling/core_table.hpp"
#include "runtime/scheduling/loop_offers.hpp"
#include "runtime/scheduling/worker_cores.hpp"

namespace spillway {

/// Decides what a node's cores do. An event costs it the same however many there are: it asks each
/// stage what it would do with a core, and looks for one in the `core_index`. Only a review visits
/// them all.
class core_dispatcher {
 public:
  core_dispatcher(const plan& planned, int rank, node_flow& flow, lane_table& lanes);
  core_dispatcher(const core_dispatcher&) = delete;
  core_dispatcher& operator=(const core_dispatcher&) = delete;

  [[nodiscard]] const core_table& table() const { return cores_; }
  [[nodiscard]] worker_cores& workers() { return workers_; }
  [[nodiscard]] std::size_t cores_held(lane_id lane) const;

  void install(std::size_t core, lease granted, run_time now);
  /// Charges every core, and has each look again at the work that it has declined.
  lease_book& review(run_time now);
  /// Throws if an invariant is broken. It visits every core.
  void check(run_time now);

  // A pass of the dispatcher calls these in order, and begins again once one has changed anything.
  /// Serves wide steps and loops, which do not ask the leases. True if work has begun.
  bool prepare(run_time now);
  /// The best use of a free core. The lane of `awake` needs no waking.
  choice propose(std::optional<std::size_t> awake, run_time now);
  void carry_out(const choice& chosen, run_time now);
  /// Takes one core at most from a worker, since that may be all that its rival needs.
  bool displace_worker(run_time now);
  /// After the last pass.
  void finish_assigning();

  /// Call it while the lane is still busy.
  void release(lane_id lane, run_time now);
  // As the dispatcher's.
  void offer(lane_id lane, std::shared_ptr<shared_loop> loop, run_time now);
  void await_helpers(lane_id lane, run_time now);
  void await_replicas(lane_id lane, run_time now);
  void rejoin(lane_id lane, run_time now);

 private:
  struct stage_state {
    int width = 0;
    bool in_workers = false;
    bool is_replicated = false;
    /// The pass in which the next three were worked out.
    std::uint64_t pass = 0;
    bool may_borrow = true;
    core_index::force force = {};
    std::optional<stage_demand> wanted = {};
  };

  /// A wide step that is collecting cores as they come free. There is one at a time.
  struct forming_gang {
    lane_id lane;
    stage_id stage;
  };

  enum class challenge { none, by_borrower, by_owner };

  void refresh(run_time now);
  void relist(std::size_t core, run_time now);
  void list_idle_cores(std::optional<std::size_t> but = {});
  void flag_loops_on(std::size_t core);

  [[nodiscard]] std::optional<node_flow::next_call> next_call(stage_id stage, run_time now) const;
  const stage_state& demand_of(stage_id stage, run_time now);
  void update_demand(stage_id stage, run_time now);
  [[nodiscard]] std::optional<stage_demand> find_demand(stage_id stage, run_time now);
  /// Fills `wanting_` with those that have work and are listed on any of the cores. False if none
  /// is.
  bool find_stages_wanting(const index_set& cores, run_time now);
  template <class Cores, class Ask>
  void ask_cores(const Cores& cores, bool borrowed, Ask accepts);
  choice read_lease_of(std::size_t core, run_time now, std::optional<int> worse_rank = {});
  choice choose(std::size_t core, bool is_awake, run_time now);
  challenge challenge_worker(std::size_t core, run_time now);
  std::optional<std::size_t> find_core_to_displace(run_time now);

  [[nodiscard]] index_set spare_cores(run_time now);
  bool grow_gang(run_time now);
  bool serve_loop(lane_id lane, run_time now);
  void count_idle_cores(step_batch& work, std::size_t own);

  const plan& plan_;
  node_flow& flow_;
  lane_table& lanes_;
  core_table cores_;
  core_index index_;
  worker_cores workers_;
  loop_offers loops_;
  std::vector<stage_state> stages_;
  /// The resident stages.
  std::vector<stage_id> engines_;
  std::optional<forming_gang> forming_;
  std::uint64_t pass_ = 0;

  /// Idle cores are listed only once the index is needed, since most get work before that.
  index_set unlisted_;
  /// By core: when the grant of its holder will lapse.
  min_tree<run_time> lapses_{never};
  /// Their background steps are charged as owned only while an owner waits for them.
  index_set overcharged_;
  /// Workers' cores that may have to be taken even though no stage has work to begin.
  index_set contested_;
  /// Those that workers have lost since `finish_assigning`.
  index_set displaced_;

  // Kept only to spare allocations.
  index_set askable_;
  std::vector<stage_id> wanting_;
};

}  // namespace spillway
