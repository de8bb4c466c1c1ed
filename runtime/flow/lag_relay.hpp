#pragma once

#include <map>
#include <set>

#include "runtime/flow/flow_message.hpp"
#include "runtime/flow/lag_window.hpp"

namespace spillway {

class task_router;

/// One node's part in keeping a loop within its `max_lag`. The leader's node has the window, and
/// passes its grants to the gate once every node of the follower has the version that they assume.
class lag_relay {
 public:
  /// `router` must outlive it.
  lag_relay(task_router& router, stage_id leader);

  [[nodiscard]] stage_id leader() const { return leader_; }
  void hear(int peer, const flow_message::lag_notice& notice);
  /// After each event. True if that may have given a stage something to do.
  bool exchange();

 private:
  using kind = flow_message::lag_notice::kind;

  void report();
  void grant(lag_window& window);
  void tell(stage_id whom, kind what, std::uint64_t value);

  task_router& router_;
  stage_id leader_;
  const feedback_loop& loop_;
  bool has_moved_ = false;

  // What this node has told the leader's.
  std::uint64_t version_told_ = 0;
  bool has_told_gates_end_ = false;
  bool has_told_side_inputs_end_;

  // On the leader's node.
  /// By each rank of the follower.
  std::map<int, std::uint64_t> versions_;
  std::set<int> with_side_inputs_;
  bool has_begun_;
  std::uint64_t credit_told_ = 0;
};

}  // namespace spillway
