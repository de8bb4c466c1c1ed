#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/flow/gather_buffer.hpp"
#include "runtime/flow/instance_pool.hpp"
#include "runtime/flow/peer_links.hpp"
#include "runtime/flow/replica_hands.hpp"
#include "runtime/flow/round_dealer.hpp"
#include "runtime/flow/stint.hpp"
#include "runtime/flow/task_queue.hpp"
#include "runtime/observation/node_progress.hpp"

namespace spillway {

/// The device time for which a stint held partitions.
struct occupancy {
  duration total{};
  duration borrowed{};
};

/// The tasks on one node: which stages could take a step, what that step is, where its outputs go,
/// and when a stage has ended. It has no clock, thread or I/O, and runs no stage.
class node_flow {
 public:
  /// `planned` must outlive it.
  node_flow(const plan& planned, int rank);

  struct next_call {
    stint::call call = stint::call::start;
    device_id device = host_device_id;
    std::size_t instance = 0;
    /// Since when this work has waited.
    run_time since{};
  };
  /// What the stage would do if it had a lane on the device.
  [[nodiscard]] std::optional<next_call> next(stage_id id, device_id device, run_time now) const;
  /// Fills `work` with what `next` gave.
  void begin(stage_id id, next_call chosen, run_time now, stint& work);
  /// Takes in what a running stint has done, and takes back what it has not begun.
  void recall(stint& work, run_time now);
  void settle(stint& work, occupancy held, run_time now);
  /// Counts the time of a lane that helped with another's step.
  void account(const stint& work, occupancy held);

  void receive(int peer, flow_message message, run_time now);
  /// Decides what to send to peers, once the lanes have taken what they can. True if tasks left, so
  /// that their producers may go on.
  bool exchange(run_time now);
  /// Makes the next `exchange` look at every stage, since time alone can make a move worthwhile.
  void review();
  std::map<int, flow_message> take_messages();

  /// Ends the sources.
  void drain() { draining_ = true; }

  [[nodiscard]] const instance_pool& instances(stage_id id, device_id device) const {
    return stages_[id].instances[device];
  }
  /// When the first of the stage's sleeping generators wakes, after `now`.
  [[nodiscard]] run_time next_wake(stage_id id, run_time now) const;
  [[nodiscard]] const task_queue& queue(stage_id id) const { return stages_[id].queue; }
  [[nodiscard]] bool is_finished(stage_id id) const { return stages_[id].finished; }
  [[nodiscard]] bool all_finished() const { return unfinished_ == 0; }
  /// The first thing that went wrong. No step begins after it.
  [[nodiscard]] const std::optional<std::string>& failure() const { return failure_; }
  [[nodiscard]] node_progress progress(run_time now) const;

 private:
  struct stage_state {
    stage_state(const planned_stage& described, stage_id id, int rank, std::size_t devices);

    /// The instances on the kind of device that it prefers: how many could run, how many do, and
    /// what a task costs there.
    [[nodiscard]] std::size_t capacity() const;
    [[nodiscard]] std::size_t running() const;
    [[nodiscard]] duration task_cost() const;
    [[nodiscard]] bool instances_have_finished() const;

    const planned_stage& planned;
    /// Its input comes to this node.
    bool hosted;
    task_queue queue;
    gather_buffer groups;
    /// On each node that has a replica, and on that of the first.
    std::optional<replica_hands> hands;
    std::optional<round_dealer> dealer;
    /// By device.
    std::vector<instance_pool> instances;
    /// By output.
    std::vector<versioned_task> published;
    /// The stages that take its tasks, from any output.
    std::vector<stage_id> consumers;
    /// A source whose `produce` has been called.
    bool producing = false;

    // The end comes in three parts. Once nothing upstream runs here and no task is left that could
    // go to a peer, the stage is drained and says so. Once every peer has too, no more input can
    // come. Once its instances have finished, it has.
    std::size_t open_inputs;
    int drained_peers = 0;
    bool drained = false;
    bool finished = false;

    bool awaits_exchange = false;
  };

  [[nodiscard]] std::optional<stage_id> blocked_by(stage_id id) const;
  [[nodiscard]] const followed_output* missing_leader(const stage_state& stage) const;
  [[nodiscard]] bool is_stretching(const stage_state& stage) const;
  [[nodiscard]] bool input_has_ended(const stage_state& stage) const;
  [[nodiscard]] std::optional<next_call> next_for_input(const stage_state& stage, device_id device,
                                                        run_time now) const;
  [[nodiscard]] static bool overflow_pays(const stage_state& stage, device_id device,
                                          std::size_t waiting, duration waited);
  [[nodiscard]] queue_size limit_for(stage_id id) const;
  [[nodiscard]] std::optional<std::string> describe_wait(stage_id id) const;

  [[nodiscard]] std::optional<next_call> next_for_replica(stage_id id, device_id device,
                                                          run_time now) const;
  void receive_rounds(int peer, flow_message& message, run_time now);
  /// True if it took tasks from the queue, or dealt a round.
  bool advance_rounds(stage_id id, run_time now);

  void size_stint(const stage_state& stage, stint& work) const;
  void take_inputs(stage_id id, stint& work);
  parcel pop(stage_id id);
  void absorb(stint& work, run_time now);
  void spend(const group_mark& spent);
  void changed(stage_id id);
  void propagate();
  void finish(stage_id id);
  void fail(std::string cause);

  const plan& plan_;
  int rank_;
  std::vector<stage_state> stages_;
  peer_links links_;
  std::vector<stage_id> changed_;
  std::vector<stage_id> awaiting_exchange_;
  std::vector<stage_id> with_replicas_;
  std::size_t unfinished_;
  bool draining_ = false;
  std::optional<std::string> failure_;
  node_progress progress_;
};

}  // namespace spillway
