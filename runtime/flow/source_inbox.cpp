#include "runtime/flow/inboxes.hpp"
#include "runtime/flow/pooled_inbox.hpp"
#include "runtime/flow/task_router.hpp"
#include "runtime/state/replay_digest.hpp"

namespace spillway {
namespace {

/// A source closes an epoch as soon as that is cut, and is saved in the middle of `produce`.
class source_inbox final : public pooled_inbox {
 public:
  using pooled_inbox::pooled_inbox;

  [[nodiscard]] queue_size backlog() const override { return {}; }
  [[nodiscard]] std::optional<std::string> awaited() const override {
    return stage().saving || must_close() ? "a commit" : "its next task";
  }

  [[nodiscard]] std::optional<next_call> next(device_id device, run_time now) const override {
    using call = step_batch::call;
    const instance_pool& pool = stage().instances[device];
    if (pool.size() == 0) {
      return next_call{call::start, device, 0};
    }
    const instance_pool::instance& only = pool[0];
    const commit_group_status& commit_group = stage().commit_group;
    const bool is_working = only.at == instance_pool::phase::working;
    const auto make = [&](call what) { return call_on(what, device, pool, 0, now); };
    if (only.running || (is_working && must_close())) {
      return std::nullopt;
    }
    if (only.cell->awaits_save) {
      return make(call::save);
    }
    if (router().is_held_up(stage())) {
      return std::nullopt;
    }
    const bool suspended = only.cell->standing.resume_at.has_value();
    const bool is_cut_short = commit_group.life == commit_group_life::sealed && commit_group.ends;
    if (is_working && (is_cut_short || (is_producing_ && !suspended))) {
      return commit_group.cutting ? std::nullopt : make(call::finish);
    }
    if (((commit_group.is_draining() || !stage().has_credit()) && is_working) ||
        router().pauses().is_paused(stage(), device, nullptr)) {
      return std::nullopt;
    }
    if (!suspended) {
      return make(call::produce);
    }
    return only.cell->resumes_at() <= now ? make(call::resume) : std::nullopt;
  }

  void fill(step_batch& work) override {
    is_producing_ = is_producing_ || work.begins_with == step_batch::call::produce;
    if (stage().planned.gates_for && stage().has_credit()) {
      work.room_tasks = std::min(work.room_tasks, stage().credit - stage().position);
    }
    add_turn({&cell_for(work, {}), work.begins_with}, work);
  }

  void count(step_batch_results& results, const step_batch& /*work*/) override {
    stage().position += results.emitted;
    if (results.replay_digest) {
      digest_ = std::exchange(results.replay_digest, std::nullopt);
    }
  }

  // What a running source emits would be of the next epoch, and after a drain there is none.
  [[nodiscard]] bool can_close() const override {
    return pooled_inbox::can_close() &&
           !((stage().checkpointed || stage().commit_group.is_draining()) && stage().running() > 0);
  }
  [[nodiscard]] run_time wants_to_close_since() const override { return run_time::min(); }
  [[nodiscard]] bool is_starved(run_time /*now*/) const override { return true; }
  [[nodiscard]] bool is_held_up_by_saving() const override { return false; }

  void begin_saving() override {
    pooled_inbox::begin_saving();
    stage().snapshot.set_finished(stage().life == stage_life::finished);
    stage().snapshot.set_position(stage().position);
    if (const auto digest = std::exchange(digest_, std::nullopt)) {
      stage().snapshot.add(save_replay_digest(*digest));
    }
  }

 private:
  [[nodiscard]] bool must_close() const {
    return stage().checkpointed && stage().commit_group.cutting && !stage().gate.is_closed();
  }
  // Its `save` may be how it learns of commits. But every core may be in a long step.
  [[nodiscard]] bool has_changed(device_id device, std::size_t instance) const override {
    return !stage().planned.takes_partition() || pooled_inbox::has_changed(device, instance);
  }

  /// Its `produce` has been called.
  bool is_producing_ = false;
  /// Of the tasks that it has emitted, if that has changed since it was saved.
  std::optional<std::uint64_t> digest_;
};

}  // namespace

std::unique_ptr<instance_inbox> make_source_inbox(task_router& router, stage_flow& stage) {
  return std::make_unique<source_inbox>(router, stage);
}

}  // namespace spillway
