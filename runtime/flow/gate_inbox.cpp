#include <algorithm>

#include "runtime/flow/inboxes.hpp"
#include "runtime/flow/pooled_inbox.hpp"
#include "runtime/flow/task_router.hpp"

namespace spillway {
namespace {

/// Passes on as many tasks as the stage has credit for.
class gate_inbox final : public pooled_inbox {
 public:
  using pooled_inbox::pooled_inbox;

  [[nodiscard]] queue_size backlog() const override { return line().size(); }

  [[nodiscard]] std::optional<next_call> next(device_id device, run_time now) const override {
    using call = step_batch::call;
    const instance_pool& pool = stage().instances[device];
    if (pool.size() == 0) {
      return next_call{call::start, device, 0};
    }
    const auto make = [&](call what) { return call_on(what, device, pool, pool.idle(1), now); };
    if (stage().saving) {
      return make(call::save);
    }
    if (ready() == 0) {
      const bool has_ended = stage().arrivals_have_ended() && !stage().commit_group.cutting;
      return has_ended ? make(call::finish) : std::nullopt;
    }
    // In a drain it stops as a source does, and what waits here is committed.
    const bool has_stopped =
        stage().commit_group.is_draining() && stage().commit_group.commits_midway;
    return has_stopped || !stage().has_credit() || router().is_held_up(stage()) ? std::nullopt
                                                                                : make(call::step);
  }

  void fill(step_batch& work) override {
    if (work.begins_with == step_batch::call::step) {
      work.most_steps = std::min({ready(), work.room_tasks, stage().credit - stage().position});
      while (work.inputs.size() < work.most_steps) {
        work.inputs.push_back(take_ready());
      }
    }
    add_turn({&cell_for(work, {}), work.begins_with}, work);
  }

  void count(step_batch_results& results, const step_batch& /*work*/) override {
    stage().position += results.emitted;
  }
  // It closes before its leader does. Or a commit would have tasks that were let in for versions
  // which the commit lacks, and a recovery would put them all to an older one.
  [[nodiscard]] run_time wants_to_close_since() const override { return run_time::min(); }
  // A commit must have its position as of the very moment at which it closes.
  [[nodiscard]] bool can_close() const override {
    return pooled_inbox::can_close() && stage().running() == 0;
  }
  void begin_saving() override {
    pooled_inbox::begin_saving();
    stage().snapshot.set_position(stage().position);
  }
};

}  // namespace

std::unique_ptr<instance_inbox> make_gate_inbox(task_router& router, stage_flow& stage) {
  return std::make_unique<gate_inbox>(router, stage);
}

}  // namespace spillway
