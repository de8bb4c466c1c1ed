#include "runtime/flow/inboxes.hpp"

#include <algorithm>

#include "runtime/flow/task_router.hpp"

namespace spillway {
namespace {

std::vector<order_front> first_fronts(const task_router& router, stage_id orderer,
                                      const open_work& open) {
  if (const auto committed = open.fronts.find(orderer); committed != open.fronts.end()) {
    return committed->second;
  }
  std::vector<order_front> fronts;
  for (stage_id id = 0; id < orderer; ++id) {
    const planned_stage& stage = router[id].planned;
    if ((stage.kind.is_source || stage.gates_for == orderer) &&
        std::ranges::binary_search(stage.ordered_by, orderer)) {
      const std::uint64_t position = router[id].position;
      fronts.push_back({id, position, joint_before(id, position)});
    }
  }
  return fronts;
}

std::unique_ptr<instance_inbox> make_last_inbox(task_router& router, stage_flow& stage,
                                                const restore_point* restored) {
  const planned_stage& planned = stage.planned;
  const saved_stage* saved = saved_for(restored, stage.id);
  if (planned.kind.is_source) {
    return make_source_inbox(router, stage);
  }
  if (planned.gates_for) {
    return make_gate_inbox(router, stage);
  }
  const bool has_ended = saved != nullptr && saved->finished;
  if (planned.key && !has_ended) {
    return make_keyed_inbox(router, stage);
  }
  if (takes_rounds(planned) && planned.runs_on(router.rank()) && !has_ended) {
    return make_replicated_inbox(router, stage);
  }
  return make_plain_inbox(router, stage);
}

}  // namespace

void make_inboxes(task_router& router, stage_flow& stage, const restore_point* restored,
                  const open_work& open) {
  std::unique_ptr<instance_inbox> last = make_last_inbox(router, stage, restored);
  stage.last = last.get();
  auto& chain = stage.inboxes;
  chain.push_back(std::move(last));
  if (stage.sorts && stage.planned.after_commit && restored != nullptr) {
    chain.insert(chain.begin(), make_committed_inbox(router, stage, *chain.front()));
  }
  if (stage.sorts && stage.planned.gather) {
    chain.insert(chain.begin(), make_gathered_inbox(router, stage, *chain.front()));
  }
  if (stage.sorts && stage.planned.ordered) {
    chain.insert(chain.begin(), make_ordered_inbox(router, stage, *chain.front(),
                                                   first_fronts(router, stage.id, open)));
  }
  stage.bypasses_queue = chain.size() == 1 && stage.last->bypasses_queue();
}

}  // namespace spillway
