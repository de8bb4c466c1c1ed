#include "runtime/flow/held_replies.hpp"

#include <algorithm>

#include "runtime/data/request_field.hpp"

namespace spillway {

bool held_replies::are_needed(const plan& planned, stage_id stage) {
  const planned_stage& reply = planned.stages[stage];
  if (!reply.is_reply() || std::ranges::any_of(planned.stages, [&](const planned_stage& each) {
        return each.commit_group == reply.commit_group && each.has_unsaved_state();
      })) {
    return false;
  }
  std::vector<bool> has_state_behind(stage + 1);
  for (stage_id id = 0; id <= stage; ++id) {
    const planned_stage& each = planned.stages[id];
    has_state_behind[id] = (each.reply && (each.kind.is_stateful || each.asks_for_effects)) ||
                           std::ranges::any_of(each.inputs, [&](stage_id input) -> bool {
                             return has_state_behind[input];
                           });
  }
  return has_state_behind[stage];
}

held_replies::held_replies(const saved_stage* saved) {
  if (saved == nullptr) {
    return;
  }
  for (const saved_instance& instance : saved->instances) {
    for (const task& answer : instance.waiting) {
      restored_.emplace(request_number(answer).value_or(0), answer);
    }
  }
}

saved_instance held_replies::save(std::uint64_t epoch) const {
  saved_instance saved;
  for (const task_envelope& each : held_) {
    if (each.epoch <= epoch) {
      saved.waiting.push_back(each.item);
    }
  }
  return saved;
}

std::vector<task_envelope> held_replies::release(std::uint64_t epoch) {
  const auto free = std::ranges::stable_partition(
      held_, [&](const task_envelope& each) { return each.epoch > epoch; });
  std::vector<task_envelope> released;
  for (task_envelope& answer : free) {
    const auto request = under_way_.find(request_number(answer.item).value_or(0));
    if (request != under_way_.end() && !request->second) {
      restored_.emplace(request->first, std::move(answer.item));
    } else {
      released.push_back(std::move(answer));
    }
  }
  held_.erase(free.begin(), free.end());
  return released;
}

void held_replies::expect_answer_from(const task& restored) {
  if (const auto number = request_number(restored)) {
    under_way_.emplace(*number, false);
  }
}

bool held_replies::is_under_way(const task& request) {
  const auto number = under_way_.empty() ? std::nullopt : request_number(request);
  const auto found = number ? under_way_.find(*number) : under_way_.end();
  if (found != under_way_.end()) {
    found->second = true;
  }
  return found != under_way_.end();
}

batch held_replies::answers_to(const task& request) const {
  batch answers;
  if (const auto number = restored_.empty() ? std::nullopt : request_number(request)) {
    for (auto [found, last] = restored_.equal_range(*number); found != last; ++found) {
      answers.push_back(found->second);
    }
  }
  return answers;
}

}  // namespace spillway
