// The part of node_flow that steps replicas together.
#include <algorithm>
#include <stdexcept>

#include "runtime/flow/node_flow.hpp"

namespace spillway {

std::optional<node_flow::next_call> node_flow::next_for_replica(stage_id id, device_id device,
                                                                run_time now) const {
  const stage_state& stage = stages_[id];
  const instance_pool& pool = stage.instances[device];
  if (pool.size() < pool.capacity()) {
    return next_call{stint::call::start, device, pool.size()};
  }
  // The other replicas may be waiting for this one on the very GPUs that its consumer needs.
  const bool may_be_held_up = device == host_device_id || stage.planned.replicas == 1;
  if (const auto instance = pool.resumable(now); instance && !(may_be_held_up && blocked_by(id))) {
    return next_call{stint::call::resume, device, *instance,
                     std::min(now, pool.free_since(*instance))};
  }
  if (const auto turn = stage.hands->next(device, pool)) {
    return next_call{turn->last ? stint::call::finish : stint::call::step, device, turn->instance,
                     turn->since};
  }
  return std::nullopt;
}

void node_flow::receive_rounds(int peer, flow_message& message, run_time now) {
  for (flow_message::hand& hand : message.hands) {
    std::optional<replica_hands>& hands = stages_[hand.stage].hands;
    if (!hands) {
      throw std::runtime_error("it dealt tasks to a stage that has no replica on this node");
    }
    hands->accept(std::move(hand), now);
  }
  for (const auto& [id, rounds] : message.rounds_played) {
    if (stages_[id].dealer) {
      stages_[id].dealer->hear(peer, rounds);
    }
  }
}

bool node_flow::advance_rounds(stage_id id, run_time now) {
  stage_state& stage = stages_[id];
  if (const auto rounds = blocked_by(id) ? std::nullopt : stage.hands->take_news()) {
    if (stage.dealer) {
      stage.dealer->hear(rank_, *rounds);
    } else {
      links_.send_played({id, *rounds});
    }
  }
  if (!stage.dealer) {
    return false;
  }
  const bool collects = stage.dealer->wants_input() && stage.queue.size().tasks > 0;
  while (stage.dealer->wants_input() && stage.queue.size().tasks > 0) {
    stage.dealer->collect(pop(id));
  }
  if (collects) {
    changed(id);
    propagate();
  }
  if (missing_leader(stage) != nullptr || !stage.dealer->can_deal(input_has_ended(stage))) {
    return collects;
  }
  std::vector<versioned_task> leaders;
  leaders.reserve(stage.planned.follows.size());
  for (const followed_output& leader : stage.planned.follows) {
    leaders.push_back(stages_[leader.stage].published[leader.output]);
  }
  for (auto& [rank, hand] : stage.dealer->deal(std::move(leaders))) {
    if (rank == rank_) {
      stage.hands->accept(std::move(hand), now);
    } else {
      links_.send_hand(rank, std::move(hand));
    }
  }
  return true;
}

}  // namespace spillway
