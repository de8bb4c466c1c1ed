#include <fmt/format.h>

#include "runtime/flow/node_flow.hpp"

// What the node tells the coordinator.
namespace spillway {
using namespace std::chrono_literals;

void node_flow::account(const stint& work, occupancy held) {
  stage_progress& done = progress_.stages[work.stage];
  const duration busy = work.outcome.busy;
  done.busy += busy;
  done.retried += work.outcome.retried;
  if (stages_[work.stage].instances[work.device].is_overflow()) {
    done.overflowed += busy;
  } else if (work.begins_with != stint::call::start) {
    done.occupied += held.total;
  }
  if (held.borrowed > 0ns) {
    done.borrowed += scaled(busy, to_seconds(held.borrowed) / to_seconds(held.total));
  }
}

std::optional<std::string> node_flow::describe_wait(stage_id id) const {
  const stage_state& stage = stages_[id];
  if (!(stage.hosted || stage.hands) || stage.finished) {
    return std::nullopt;
  }
  if (const followed_output* leader = stage.hosted ? missing_leader(stage) : nullptr) {
    return fmt::format(R"("{}" waits for a first version of "{}")", stage.planned.name,
                       leader->name);
  }
  if (const auto consumer = blocked_by(id)) {
    return fmt::format(R"("{}" waits for room in the queue of "{}")", stage.planned.name,
                       plan_.stages[*consumer].name);
  }
  return fmt::format(R"("{}" waits for input)", stage.planned.name);
}

node_progress node_flow::progress(run_time now) const {
  node_progress result = progress_;
  result.finished = all_finished() && !failure_;
  result.at_rest = !failure_;
  for (stage_id id = 0; id < stages_.size(); ++id) {
    const stage_state& stage = stages_[id];
    result.stages[id].queued = stage.queue.size().tasks + stage.queue.held() +
                               (stage.dealer ? stage.dealer->collected() : 0) +
                               (stage.hands ? stage.hands->waiting_tasks() : 0);
    for (device_id device = 0; device < stage.instances.size(); ++device) {
      result.at_rest = result.at_rest && stage.instances[device].running() == 0 &&
                       !next(id, device, now) && next_wake(id, now) == never;
    }
  }
  for (stage_id id = 0; result.at_rest && id < stages_.size(); ++id) {
    if (auto wait = describe_wait(id)) {
      result.waits.push_back(*std::move(wait));
    }
  }
  return result;
}

}  // namespace spillway
