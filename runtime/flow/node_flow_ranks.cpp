// The part of node_flow that takes tasks in the order that a policy gives them.
#include <algorithm>
#include <spillway/policy.hpp>

#include "runtime/data/lineage.hpp"
#include "runtime/flow/node_flow.hpp"

namespace spillway {

void node_flow::rank_tasks(device_id device, std::shared_ptr<policy> by) {
  rankers_.resize(plan_.cluster.devices(rank_));
  rankers_[device] = std::move(by);
}

double node_flow::rank_of(stage_id id, device_id device, const task& item, duration served) const {
  return rankers_[device]->rank({id, item, detail::task_access::lineage_of(item)->due, served});
}

// Nothing if no task can take a step.
std::optional<node_flow::next_call> node_flow::next_by_rank(stage_id id, device_id device,
                                                            run_time now) const {
  const stage_flow& stage = stages_[id];
  const instance_pool& pool = stage.instances[device];
  std::optional<next_call> first;
  for (std::size_t number = 0; number < pool.size(); ++number) {
    const instance_pool::instance& each = pool[number];
    if (each.running || !each.in_hand || each.cell->resumes_at() > now ||
        is_paused(stage, device, &each.cell->standing)) {
      continue;
    }
    const next_call resuming{stint::call::resume, device, number, std::min(now, each.since),
                             rank_of(id, device, *each.in_hand, each.task_time)};
    if (!first || std::pair(resuming.rank, resuming.since) < std::pair(first->rank, first->since)) {
      first = resuming;
    }
  }
  std::optional<next_call> fresh = next_for_input(stage, device, now);
  if (!fresh) {
    return first;
  }
  fresh->rank = std::numeric_limits<double>::infinity();
  for (std::size_t position = 0; position < stage.ready(); ++position) {
    fresh->rank = std::min(fresh->rank, rank_of(id, device, stage.queue[position].item, {}));
  }
  return first && first->rank <= fresh->rank ? first : fresh;
}

// Each step is then a stint of its own, since the order may be another after it.
void node_flow::prepare_ranked(stage_id id, stint& work) {
  work.most_steps = work.room_tasks = 1;
  if (work.begins_with != stint::call::step) {
    return;
  }
  stage_flow& stage = stages_[id];
  std::vector<std::pair<double, std::size_t>> ranked;
  ranked.reserve(stage.ready());
  for (std::size_t position = 0; position < stage.ready(); ++position) {
    ranked.emplace_back(rank_of(id, work.device, stage.queue[position].item, {}), position);
  }
  const std::size_t taken = std::min(work.batch, ranked.size());
  std::ranges::partial_sort(ranked, ranked.begin() + static_cast<std::ptrdiff_t>(taken));
  for (std::size_t turn = taken; turn-- > 0;) {
    const std::size_t position = ranked[turn].second;
    stage.queue.bring_forward(position);
    for (std::size_t other = 0; other < turn; ++other) {
      ranked[other].second += ranked[other].second < position ? 1 : 0;
    }
  }
  stage.instances[work.device][work.instance].in_hand = stage.queue.front().item.derive();
}

}  // namespace spillway
