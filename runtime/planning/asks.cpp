#include "runtime/planning/asks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>

namespace spillway {
namespace {

/// Null if it answers every question by itself.
const char* why_unfit_to_answer(const planned_stage& stage) {
  if (stage.kind.is_source || stage.is_reply()) {
    return stage.is_reply() ? "answers callers alone" : "is a source, and takes no tasks";
  }
  if (stage.gather || stage.replicated || stage.after_commit) {
    return stage.gather       ? "waits for whole groups"
           : stage.replicated ? "waits for whole rounds"
                              : "waits for a commit, which would wait for the answer";
  }
  if (stage.batch_least > 1 && !stage.batch_wait && !stage.deadline) {
    return "waits for full batches, which its askers may never fill. Give its batch a `wait`";
  }
  return stage.drops_oldest ? "drops tasks when its queue is full" : nullptr;
}

// A failed step is taken out of the state by going back to just before it, since the steps
// before that could not be repeated without asking again.
void check_asker(const stage_entry& entry) {
  const planned_stage& stage = entry.planned;
  if (stage.replicated) {
    entry.refuse("asks", "a replica cannot ask, since replicas complete each round together");
  }
  if (stage.undoes_failures && !stage.kind.is_stateful) {
    entry.refuse("asks", "it asks and seems to keep state, so it must save that state");
  }
  if (stage.kind.is_stateful && stage.concurrency > 1) {
    entry.refuse("concurrency",
                 "a stage that asks and has state takes one task at a time. Remove its "
                 "`concurrency`: with a `key`, different keys still ask side by side.");
  }
}

}  // namespace

void check_asks(std::vector<stage_entry>& stages) {
  for (stage_id id = stages.size(); id-- > 0;) {
    planned_stage& stage = stages[id].planned;
    stage.has_effects =
        stage.kind.is_stateful || stage.has_unsaved_state() ||
        std::ranges::any_of(std::span(stage.outputs).subspan(1), [](const planned_output& output) {
          return !output.consumers.empty() || !output.followers.empty();
        });
    for (const stage_id asked : stage.asks) {
      const planned_stage& other = stages[asked].planned;
      if (const char* const cause = why_unfit_to_answer(other)) {
        stages[id].refuse("asks", fmt::format(R"(it asks "{}", which {}.)", other.name, cause));
      }
      stage.asks_for_effects = stage.asks_for_effects || other.has_effects;
    }
    stage.has_effects = stage.has_effects || stage.asks_for_effects;
    if (!stage.asks.empty()) {
      check_asker(stages[id]);
    }
    if (!stage.askers.empty()) {
      stage.steps_in_runs = stage.overlaps_steps = false;
    }
  }
}

}  // namespace spillway
