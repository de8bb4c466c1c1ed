// The part of node_flow that keeps an order buffer within its limit.
//
// The buffer takes all that comes, so that the task it waits for is never shut out. When it is full
// it has every node pause the work that would only add to it: the sources, and the steps that are
// known not to stand before that task.
#include <algorithm>

#include "runtime/flow/node_flow.hpp"

namespace spillway {
namespace {

/// Where the stage states no limit. One that is slow has a short queue, but the stages before it
/// still finish far out of order.
constexpr std::size_t usual_buffer_tasks = 1024;

std::uint64_t furthest_index(const std::vector<order_front>& fronts) {
  return std::ranges::max(fronts, {}, &order_front::index).index;
}

bool waits_for_more_input(const stage_flow& stage, std::uint64_t index) {
  if (stage.planned.key) {
    return stage.planned.batch_least > 1 && stage.mail().tasks > 0;
  }
  return (stage.dealer || stage.planned.batch_least > 1) &&
         std::ranges::any_of(stage.short_batch(),
                             [&](const parcel* each) { return each->item.index() <= index; });
}

// Its input is in source order, so nothing that is needed can be on its way behind what is not.
bool is_ahead_of_front(const stage_flow& stage, const order_front& front,
                       const actor_standing* suspended) {
  if (stage.queue.has_index_up_to(front.index)) {
    return false;
  }
  if (suspended == nullptr) {
    return true;
  }
  // A group that is waited for needs all its parts.
  return std::ranges::count(suspended->joints, front.joint) == 0 &&
         (suspended->index > front.index || stage.planned.gathered_by.empty());
}

bool has_older_step(const instance_pool& pool, std::uint64_t index) {
  return std::ranges::any_of(pool.all(), [&](const instance_pool::instance& each) {
    return each.cell->standing.index && each.cell->standing.index < index;
  });
}

}  // namespace

void node_flow::review_pause(stage_id id) {
  stage_flow& stage = stages_[id];
  const std::vector<order_front>& fronts = stage.order->fronts();
  queue_size limit = stage.queue.limit();
  limit.tasks = stage.planned.queue_tasks.value_or(std::max(limit.tasks, usual_buffer_tasks));
  const bool is_full = stage.order->waiting().reaches(limit) && fronts != stage.excused_fronts;
  if (is_full ? fronts == stage.pause.fronts : stage.pause.fronts.empty()) {
    return;
  }
  const flow_message::order_pause pause{id, stage.pause.number + 1,
                                        is_full ? fronts : std::vector<order_front>()};
  for (int peer = 0; peer < plan_.nodes(); ++peer) {
    if (peer != rank_) {
      links_.to(peer).pauses.push_back(pause);
    }
  }
  obey(pause);
}

void node_flow::obey(flow_message::order_pause pause) {
  stage_flow& stage = stages_[pause.orderer];
  std::erase(pausing_, pause.orderer);
  if (!pause.fronts.empty()) {
    pausing_.push_back(pause.orderer);
  }
  stage.pause = std::move(pause);
  stage.has_pleaded = false;
}

void node_flow::hear(const flow_message::order_plea& plea) {
  stage_flow& stage = stages_[plea.orderer];
  if (stage.order && plea.pause == stage.pause.number) {
    stage.excused_fronts = stage.pause.fronts;
    changed(plea.orderer);
  }
}

bool node_flow::plead() {
  for (const stage_id id : pausing_) {
    stage_flow& orderer = stages_[id];
    const std::uint64_t index = furthest_index(orderer.pause.fronts);
    const auto needs_input = [&](stage_id member) {
      const stage_flow& stage = stages_[member];
      return stage.hosted && !stage.finished &&
             (missing_leader(stage) != nullptr ||
              (std::ranges::binary_search(stage.planned.ordered_by, id) &&
               waits_for_more_input(stage, index)));
    };
    if (orderer.has_pleaded || std::ranges::none_of(part_of(orderer).members, needs_input)) {
      continue;
    }
    orderer.has_pleaded = true;
    const flow_message::order_plea plea{id, orderer.pause.number};
    if (orderer.order) {
      hear(plea);
      propagate();
      return true;
    }
    links_.to(orderer.planned.hosts.front()).pleas.push_back(plea);
  }
  return false;
}

bool node_flow::is_paused(const stage_flow& stage, device_id device,
                          const actor_standing* suspended) const {
  if (pausing_.empty() || (suspended != nullptr && !suspended->index)) {
    return false;
  }
  const planned_stage& planned = stage.planned;
  return std::ranges::any_of(pausing_, [&](stage_id orderer) {
    if (!std::ranges::binary_search(planned.ordered_by, orderer)) {
      return false;
    }
    if (planned.kind.is_source) {
      return true;
    }
    const std::vector<order_front>& fronts = stages_[orderer].pause.fronts;
    const auto front = std::ranges::find(fronts, planned.inputs.front(), &order_front::source);
    if (planned.inputs.size() == 1 && front != fronts.end() && !stage.sorts && !stage.hands) {
      return is_ahead_of_front(stage, *front, suspended);
    }
    return suspended != nullptr && suspended->index > furthest_index(fronts) &&
           has_older_step(stage.instances[device], *suspended->index);
  });
}

}  // namespace spillway
