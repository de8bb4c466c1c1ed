#include "runtime/flow/lag_relay.hpp"

#include <algorithm>

#include "runtime/flow/task_router.hpp"

namespace spillway {

lag_relay::lag_relay(task_router& router, stage_id leader)
    : router_(router),
      leader_(leader),
      loop_(*router.planned().stages[leader].loop),
      has_told_side_inputs_end_(loop_.side_inputs.empty()),
      has_begun_(loop_.side_inputs.empty()) {
  for (const int rank : intake_ranks(router.planned().stages[loop_.follower])) {
    versions_[rank] = 0;
  }
  for (int rank = 0; !has_begun_ && rank < router.planned().nodes(); ++rank) {
    with_side_inputs_.insert(rank);
  }
}

void lag_relay::hear(int peer, const flow_message::lag_notice& notice) {
  has_moved_ = true;
  if (notice.what == kind::credit) {
    std::uint64_t& credit = router_[loop_.gate].credit;
    credit = std::max(credit, notice.value);
  } else if (notice.what == kind::side_inputs_ended) {
    with_side_inputs_.erase(peer);
  } else if (notice.what == kind::has_version) {
    versions_[peer] = notice.value;
  } else if (lag_window* const window = router_[leader_].window) {
    window->end_at(notice.value);
  }
}

void lag_relay::tell(stage_id whom, kind what, std::uint64_t value) {
  if (const int rank = router_[whom].planned.hosts.front(); rank != router_.rank()) {
    router_.links().to(rank).lag_notices.push_back({leader_, what, value});
  } else {
    hear(rank, {leader_, what, value});
  }
}

bool lag_relay::exchange() {
  report();
  if (lag_window* const window = router_[leader_].window) {
    grant(*window);
  }
  return std::exchange(has_moved_, false);
}

void lag_relay::report() {
  const stage_flow& leader = router_[leader_];
  const std::uint64_t version = leader.published[loop_.followed.output].version;
  if (router_[loop_.follower].hosted && version > version_told_) {
    tell(leader_, kind::has_version, version_told_ = version);
  }
  const stage_flow& gate = router_[loop_.gate];
  if (gate.hosted && gate.life == stage_life::finished &&
      !std::exchange(has_told_gates_end_, true)) {
    tell(leader_, kind::gate_ended, gate.position);
  }
  const auto has_ended = [&](stage_id id) { return router_[id].life == stage_life::finished; };
  if (!has_told_side_inputs_end_ && std::ranges::all_of(loop_.side_inputs, has_ended) &&
      (leader.sorts || (leader.queue.movable() == 0 && leader.gate.held().tasks.empty()))) {
    has_told_side_inputs_end_ = true;
    tell(leader_, kind::side_inputs_ended, 0);
  }
}

void lag_relay::grant(lag_window& window) {
  stage_flow& leader = router_[leader_];
  const bool may_come = !with_side_inputs_.empty() || !leader.queue.is_exhausted() ||
                        !leader.gate.held().tasks.empty();
  // After a recovery, the loop may have been under way.
  has_begun_ = has_begun_ || window.has_begun() || (!may_come && window.is_empty());
  const std::uint64_t version = leader.published[loop_.followed.output].version;
  if (has_begun_ && version > 0 &&
      std::ranges::all_of(versions_, [&](const auto& each) { return each.second >= version; })) {
    if (const std::uint64_t credit = window.grant(!leader.planned.replicated);
        credit > credit_told_) {
      tell(loop_.gate, kind::credit, credit_told_ = credit);
    }
  }
  const bool is_stuck = has_begun_ ? window.is_stuck() : !may_come;
  has_moved_ = std::exchange(leader.takes_short_batch, is_stuck) != is_stuck || has_moved_;
}

}  // namespace spillway
