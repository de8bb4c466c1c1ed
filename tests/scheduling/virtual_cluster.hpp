#pragma once

#include <functional>
#include <map>
#include <memory>
#include <random>
#include <spillway/context.hpp>
#include <string>
#include <vector>

#include "runtime/cluster/coordinator.hpp"
#include "runtime/execution/notice_box.hpp"
#include "runtime/execution/stage_runner.hpp"
#include "runtime/scheduling/dispatcher.hpp"

namespace spillway::test {

/// For a stage in a virtual cluster: its step takes this long, on one core or on a whole GPU.
void spend(duration time);

/// For a stage in a virtual cluster: something outside the run does this, so long from now.
void later(duration delay, std::function<void()> event);

/// A cluster with this many GPUs of four partitions on each node.
cluster_shape with_gpus(std::vector<int> cores, int gpus_per_node);

/// Runs the real flow, dispatcher, policies and stages of every node on one thread, in virtual
/// time. Threads, links and actors are replaced by events, with seeded delays.
class virtual_cluster {
 public:
  struct node_state {
    node_state(const plan& planned, int own_rank, const restore_point* restored);

    int rank;
    node_flow flow;
    dispatcher lanes;
    std::vector<std::unique_ptr<policy>> rules;
    std::map<std::tuple<stage_id, device_id, std::size_t>, std::unique_ptr<stage_runner>> runners;
    std::shared_ptr<notice_box> notices = std::make_shared<notice_box>();
    run_time alarm_at = never;
    /// By lane: the time that its stint still needs.
    std::vector<duration> remaining;
    bool under_review = false;
  };

  /// With no point to start from, it commits nothing.
  virtual_cluster(plan planned, std::uint64_t seed, std::optional<restore_point> restored = {});

  /// Until the run has ended or can go no further, or until `limit`.
  void run(run_time limit = std::chrono::hours(1));
  void drain();
  /// Messages between the two nodes wait, until this time.
  void cut_link(int one, int other, run_time until);

  /// Called when a commit is durable.
  std::function<void(const commit&)> on_commit;

  /// Called whenever a node has handed out all the work that it can.
  std::function<void(node_state&)> on_settled;

  [[nodiscard]] const plan& planned() const { return plan_; }
  [[nodiscard]] run_time now() const { return now_; }
  [[nodiscard]] stage_id id(std::string_view name) const;
  [[nodiscard]] node_state& node(int rank) { return *nodes_[rank]; }
  /// As the coordinator would judge it now.
  [[nodiscard]] coordinator verdict() const;
  [[nodiscard]] json report() const;
  /// Time so far on all cores, or on all GPUs, each of which counts as one.
  [[nodiscard]] duration served(std::string_view name, gpu::device_kind kind = {});

 private:
  void at(run_time time, std::function<void()> event);
  void settle(node_state& node, std::optional<lane_id> awake = {});
  void execute(node_state& node, lane_id lane);
  void review(node_state& node);
  void send_messages(node_state& node);
  void deliver_notices();
  void advance(run_time until);
  bool complete_one();
  [[nodiscard]] double speed(const node_state& node, lane_id lane) const;
  [[nodiscard]] run_time next_event() const;

  plan plan_;
  std::mt19937_64 random_;
  std::optional<restore_point> restored_;
  run_time now_{};
  std::vector<std::unique_ptr<node_state>> nodes_;
  std::multimap<run_time, std::function<void()>> events_;
  /// When the last message on each link arrives: the next may not overtake it.
  std::map<std::pair<int, int>, run_time> last_arrival_;
};

}  // namespace spillway::test
