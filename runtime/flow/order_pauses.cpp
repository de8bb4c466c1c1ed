#include "runtime/flow/order_pauses.hpp"

#include <algorithm>

#include "runtime/flow/task_router.hpp"

namespace spillway {
namespace {

std::uint64_t furthest_index(const std::vector<order_front>& fronts) {
  return std::ranges::max(fronts, {}, &order_front::index).index;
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

void order_pauses::obey(flow_message::order_pause pause) {
  std::erase_if(in_force_,
                [&](const pause_in_force& each) { return each.asked.orderer == pause.orderer; });
  if (!pause.fronts.empty()) {
    in_force_.push_back({std::move(pause)});
  }
}

bool order_pauses::request_resumes(task_router& router) {
  for (pause_in_force& pause : in_force_) {
    const stage_flow& orderer = router[pause.asked.orderer];
    const std::uint64_t index = furthest_index(pause.asked.fronts);
    const auto needs_input = [&](stage_id member) {
      const stage_flow& stage = router[member];
      return stage.hosted && stage.life != stage_life::finished &&
             (router.missing_leader(stage) != nullptr ||
              (std::ranges::binary_search(stage.planned.ordered_by, orderer.id) &&
               stage.last->has_short_batch(index)));
    };
    if (pause.has_requested_resume ||
        std::ranges::none_of(orderer.commit_group.members, needs_input)) {
      continue;
    }
    pause.has_requested_resume = true;
    const flow_message::resume_request request{orderer.id, pause.asked.number};
    if (orderer.sorts) {
      flow_message own{.resume_requests = {request}};
      orderer.inboxes.front()->receive(router.rank(), own);
      router.propagate();
      return true;
    }
    router.links().to(orderer.planned.hosts.front()).resume_requests.push_back(request);
  }
  return false;
}

bool order_pauses::holds_back(const stage_flow& stage, device_id device,
                              const actor_standing* suspended) const {
  // The instance's deferred tasks are older, and leave only once this step has ended.
  if (suspended != nullptr && (!suspended->index || suspended->deferred > 0)) {
    return false;
  }
  const planned_stage& planned = stage.planned;
  return std::ranges::any_of(in_force_, [&](const pause_in_force& pause) {
    if (!std::ranges::binary_search(planned.ordered_by, pause.asked.orderer)) {
      return false;
    }
    if (planned.kind.is_source) {
      return true;
    }
    const std::vector<order_front>& fronts = pause.asked.fronts;
    const auto front = planned.inputs.size() == 1 && planned.askers.empty()
                           ? std::ranges::find(fronts, planned.inputs.front(), &order_front::source)
                           : fronts.end();
    if (front != fronts.end() && !stage.sorts && !takes_rounds(planned)) {
      return is_ahead_of_front(stage, *front, suspended);
    }
    return suspended != nullptr && suspended->index > furthest_index(fronts) &&
           has_older_step(stage.instances[device], *suspended->index);
  });
}

}  // namespace spillway
