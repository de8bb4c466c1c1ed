#include <utility>

#include "runtime/flow/node_flow.hpp"
#include "runtime/pipeline/replica_places.hpp"

// What comes from other nodes, and what goes to them.
namespace spillway {

void node_flow::receive(int peer, flow_message message, run_time now) {
  ++progress_.messages_received;
  for (auto& publication : message.publications) {
    links_.acknowledge(peer, publication);
    stage_state& leader = stages_[publication.stage];
    leader.published[publication.output] = {publication.version, std::move(publication.value)};
    for (const stage_id follower : leader.planned.outputs[publication.output].followers) {
      changed(follower);
    }
  }
  for (const auto& receipt : message.receipts) {
    links_.receive(peer, receipt, stages_[receipt.stage].published[receipt.output]);
  }
  for (auto& delivery : message.deliveries) {
    stage_state& stage = stages_[delivery.stage];
    progress_.stages[delivery.stage].spilled += delivery.spilled ? delivery.parcels.size() : 0;
    for (parcel& content : delivery.parcels) {
      content.queued_at = now;
      // A queue that stretches must not hold up the sender either.
      const bool credit_now = is_stretching(stage) && !stage.queue.is_full();
      if (credit_now) {
        links_.owe(peer, delivery.stage, content.bytes);
      }
      stage.queue.push({std::move(content), credit_now ? task_queue::staying : peer});
    }
    changed(delivery.stage);
  }
  for (const group_mark& spent : message.spent_marks) {
    spend(spent);
  }
  for (const auto& credit : message.credits) {
    links_.receive(peer, credit);
    changed(credit.stage);
  }
  for (const stage_id id : message.drained) {
    ++stages_[id].drained_peers;
  }
  receive_rounds(peer, message, now);
  propagate();
}

bool node_flow::exchange(run_time now) {
  bool moved = false;
  for (const stage_id id : with_replicas_) {
    moved = advance_rounds(id, now) || moved;
  }
  for (const stage_id id : std::exchange(awaiting_exchange_, {})) {
    stage_state& stage = stages_[id];
    stage.awaits_exchange = false;
    const bool may_spill = intake_ranks(stage.planned).size() > 1 && !blocked_by(id) &&
                           missing_leader(stage) == nullptr;
    if (stage.hosted
            ? may_spill && links_.spill(id, stage.queue, {stage.task_cost(), stage.running()}, now)
            : links_.route(id, stage.queue)) {
      moved = true;
      changed(id);
    }
    links_.pay(id, stage.queue.movable(), stage.task_cost());
  }
  propagate();
  return moved;
}

void node_flow::review() {
  for (stage_id id = 0; id < stages_.size(); ++id) {
    if (stages_[id].queue.movable() > 0) {
      changed(id);
    }
  }
  propagate();
}

std::map<int, flow_message> node_flow::take_messages() {
  std::map<int, flow_message> messages = links_.take_messages();
  progress_.messages_sent += messages.size();
  return messages;
}

}  // namespace spillway
