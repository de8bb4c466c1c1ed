#include "runtime/execution/question_sender.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "runtime/data/digest.hpp"
#include "runtime/data/request_field.hpp"
#include "runtime/data/version_stamps.hpp"
#include "runtime/execution/notice_box.hpp"
#include "runtime/execution/stage_caller.hpp"
#include "runtime/flow/key_name.hpp"

namespace spillway {

std::optional<stage_id> question_sender::stage_named(const std::string& name) const {
  const std::vector<stage_id>& listed = plan_.stages[id_].asks;
  const auto found =
      std::ranges::find(listed, name, [&](stage_id id) { return plan_.stages[id].name; });
  return found != listed.end() ? std::optional(*found) : std::nullopt;
}

std::optional<std::string> question_sender::why_unanswerable(const detail::question& asked) const {
  const std::optional<stage_id> to = stage_named(asked.stage);
  if (!to) {
    return fmt::format(R"(it asked "{}", which it does not list in `asks`)", asked.stage);
  }
  if (const auto& key = plan_.stages[*to].key; key && !key_name(asked.asked, *key)) {
    return fmt::format(R"(its question has no value for "{}", the key of stage "{}")", *key,
                       asked.stage);
  }
  return std::nullopt;
}

void question_sender::ask(detail::question asked, question_log::listener by) {
  stage_actor& asker = caller_.actor();
  std::vector<input_record>& records = caller_.frame().inputs.records;
  if (!records.front().questions) {
    const auto shared = std::make_shared<question_log>();
    std::ranges::for_each(records, [&](input_record& each) { each.questions = shared; });
  }
  const std::shared_ptr<question_log>& log = records.front().questions;
  // It may be the step's own input, passed on.
  if (request_number(asked.asked)) {
    asked.asked.remove_field(request_field);
  }
  asked.asked.remove_field(question_field).remove_field(versions_field);

  const std::uint64_t digest = fold_task(0, asked.asked);
  const stage_id to = stage_named(asked.stage).value_or(id_);
  question_log::entry* entry = log->find_unasked(to, digest);
  if (entry == nullptr) {
    entry = &log->add({to, digest, caller_.next_deferral()});
    if (auto cause = why_unanswerable(asked)) {
      entry->answer = detail::answer{.failure = std::move(cause)};
    } else {
      log->has_had_effects = log->has_had_effects || plan_.stages[to].has_effects;
      send(to, std::move(asked.asked), entry->ticket, log->size() - 1);
    }
  }
  entry->asked_by = by;
  asker.open_questions_[entry->ticket] = log;
  if (entry->answer) {
    caller_.lane().notices()->post(
        {.to = asker.address_, .deferral = entry->ticket, .what = actor_notice::kind::answer});
  }
}

void question_sender::send(stage_id to, task asked, std::uint64_t ticket, std::size_t ordinal) {
  const task& input = caller_.frame().inputs.tasks.front();
  const auto& [stage, device, instance, key_name] = caller_.actor().address_;
  set_asker(asked, {rank_, stage, device, instance, key_name, ticket},
            plan_.stages[id_].asks_for_effects ? std::nullopt : request_behind(input));
  const detail::lineage& parent = *detail::task_access::lineage_of(input);
  const std::string* const sender = detail::lasting_name(plan_.stages[id_].name);
  detail::task_access::set_lineage(
      asked, std::make_shared<detail::lineage>(detail::lineage{
                 .sender = sender,
                 .spelt_id = fmt::format("{}.{}.ask-{}", input.id(), *sender, ordinal),
                 .index = parent.index,
                 .due = parent.due}));
  detail::task_access::weight_bytes(asked);  // Refuses it within the step, if it nests too deep.
  unsent_.emplace_back(to, std::move(asked));
}

void question_sender::hand_over(std::uint64_t epoch, step_batch_results& results) {
  for (auto& [to, asked] : std::exchange(unsent_, {})) {
    const std::size_t bytes = detail::task_access::weight_bytes(asked);
    results.deliveries.emplace_back(
        to, task_envelope{.item = std::move(asked), .bytes = bytes, .epoch = epoch});
  }
}

const question_log::entry* question_sender::take(actor_notice answer) {
  stage_actor& asker = caller_.actor();
  const auto open = asker.open_questions_.extract(answer.deferral);
  if (!open) {
    return nullptr;
  }
  question_log::entry& entry = open.mapped()->with_ticket(answer.deferral);
  if (!entry.answer) {
    entry.answer = {.failure = std::move(answer.failure), .blames_input = answer.blames_input};
    for (auto& [name, output] : answer.outputs) {
      entry.answer->outputs.push_back(std::move(output));
    }
  }
  // If so, that step's inputs keep the log.
  return entry.asked_by && asker.deferred_.contains(entry.asked_by->deferral) ? &entry : nullptr;
}

void answer_questions(const planned_stage& stage, step_inputs& inputs,
                      const std::optional<skip_reason>& failure, step_batch_results& results) {
  for (std::size_t position = 0; !stage.askers.empty() && position < inputs.size(); ++position) {
    std::optional<return_address> asker = asker_of(inputs.tasks[position]);
    if (!asker) {
      continue;
    }
    results.answers.push_back(
        {*std::move(asker), failure ? detail::answer{.failure = failure->in_words(stage.name),
                                                     .blames_input = failure->blames_input}
                                    : detail::answer{std::move(inputs.records[position].answer)}});
  }
}

}  // namespace spillway
