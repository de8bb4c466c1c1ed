#include "runtime/execution/output_router.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "gpu/host/small_blocks.hpp"
#include "runtime/base/mix.hpp"
#include "runtime/data/block.hpp"
#include "runtime/data/digest.hpp"
#include "runtime/data/former_owners.hpp"
#include "runtime/data/version_stamps.hpp"
#include "runtime/state/replay_digest.hpp"

namespace spillway {
namespace {
using detail::task_access;

// The last output can simply take what is left of a span, if it has not left yet.
bool extend_last_output(const input_record& input, const order_span& rest,
                        step_batch_results& results) {
  if (input.last_delivery >= results.deliveries.size()) {
    return false;
  }
  for (order_span& span : results.deliveries[input.last_delivery].second.spans) {
    if (span.orderer == rest.orderer && span.to == rest.from && input.outputs > 0) {
      span.to = rest.to;
      return true;
    }
  }
  return false;
}

void inherit_common_fields(task& heir, const batch& group) {
  json common = group.front().fields();
  for (const task& part : std::span(group).subspan(1)) {
    const json& own = part.fields();
    for (auto field = common.begin(); field != common.end();) {
      const auto same = own.find(field.key());
      field = same != own.end() && *same == *field ? std::next(field) : common.erase(field);
    }
  }
  task agreed(std::move(common));
  for (const auto& [name, values] : group.front().tensors()) {
    agreed.set_tensor(name, values);
  }
  task_access::inherit_fields(heir, agreed);
}

void spend(const input_record& input, step_batch_results& results) {
  for (const group_mark& mark : input.marks) {
    if (mark.token != 0) {
      results.spent_marks.push_back({mark.gatherer, mark.group, mark.token, input.epoch});
    }
  }
  for (const order_span& rest : input.spans) {
    if (!extend_last_output(input, rest, results)) {
      results.gaps.push_back({rest.orderer, rest.from, rest.to, input.epoch});
    }
  }
}

void give_id(task& item, std::string id, const std::string* sender, const task& input) {
  const detail::lineage& parent = *task_access::lineage_of(input);
  task_access::set_lineage(
      item,
      gpu::make_small<detail::lineage>(detail::lineage{
          .sender = sender, .spelt_id = std::move(id), .index = parent.index, .due = parent.due}));
}

}  // namespace

output_router::output_router(const plan& planned, stage_id stage, int rank, std::size_t number,
                             const restore_point* restored)
    : plan_(planned),
      id_(stage),
      stage_(planned.stages[stage]),
      name_(detail::lasting_name(stage_.name)),
      generation_name_(restored != nullptr && restored->generation > 0
                           ? fmt::format("r{}-", restored->generation)
                           : ""),
      instance_name_(
          fmt::format("{}{}-{}", generation_name_, planned.cluster.launch_rank(rank), number)),
      // Open tasks keep the groups and joints that an earlier generation drew for them.
      random_state_(mix(mix(mix(stage + 1) + rank) + number) +
                    (restored != nullptr ? mix(restored->generation) : 0)) {
  for (const stage_id gatherer : stage_.gathered_by) {
    if (planned.stages[gatherer].gather == stage) {
      originates_.push_back(gatherer);
    }
  }
  if (stage_.kind.is_source && restored != nullptr && !restored->stages.empty()) {
    const bool replays = !stage_.kind.is_stateful && !stage_.kind.traits.live;
    (replays ? replayed_until_ : own_outputs_) = restored->stages[stage].position;
    committed_digest_ = replay_digest_in(restored->stages[stage]);
  }
  if (stage_.gates_for && !stage_.kind.is_source && restored != nullptr &&
      !restored->stages.empty()) {
    own_outputs_ = restored->stages[stage].position;
  }
  if (restored != nullptr && has_replay_digest(stage_)) {
    digest_ = 0;
  }
}

std::uint64_t output_router::random() { return mix(random_state_ += 0x9e3779b97f4a7c15); }

void output_router::open(step_batch& work, std::size_t count, step_inputs& inputs) {
  const std::span<task_envelope> envelopes =
      std::span(work.inputs).subspan(work.inputs_taken, count);
  work.inputs_taken += count;
  if (stage_.gather) {
    merge_group(envelopes, work.results);
  }
  for (task_envelope& each : envelopes) {
    input_record& record = inputs.add(each, work.tracks_inputs);
    if (stage_.reply) {
      record.in_reply = reply_span_of(inputs.tasks.back());
    }
    if ((inputs.size() == 1 || !stage_.gather) && !stage_.reads_splits) {
      open_groups(record.marks);
    }
  }
}

bool output_router::end_first_step(step_batch& work) {
  const std::size_t first = std::exchange(work.inputs_stepped, work.inputs_taken);
  for (std::size_t position = first; work.tracks_inputs && position < work.inputs_taken;
       ++position) {
    std::ignore = task(std::move(work.inputs[position].item));
  }
  return work.tracks_inputs && first < work.inputs_taken;
}

void output_router::note(const task& input, input_record& record, step_batch_results& results) {
  record.is_noted = true;
  if (results.notes.empty() ||
      task_access::lineage_of(results.notes.back().input.item) != task_access::lineage_of(input)) {
    results.notes.push_back({{.item = input, .bytes = record.bytes, .epoch = record.epoch}});
  }
  input_note& last = results.notes.back();
  last.input.marks = record.marks;
  last.input.spans = record.spans;
  const bool has_emitted = record.outputs > 0 || record.outputs_sent > 0 ||
                           input.fields().contains(sent_field) ||
                           (record.questions && record.questions->has_had_effects);
  last.is = has_emitted ? input_note::state::partly_emitted : input_note::state::unfinished;
}

// It keeps the groups that it has opened, which its next step finds open.
task_envelope output_router::give_back_last(step_inputs& inputs) {
  auto [item, last] = inputs.take_last();
  return {std::move(item),       last.bytes, std::move(last.marks), last.queued_at,
          std::move(last.spans), last.epoch};
}

// Puts a group's parts in the order of their ids. The first gets their tokens for outer groups,
// and stands for them all in any order.
void output_router::merge_group(std::span<task_envelope> parts, step_batch_results& results) {
  std::vector<std::pair<std::string, task_envelope>> by_id;
  std::vector<group_mark> merged;
  for (task_envelope& part : parts) {
    for (group_mark& mark : part.marks) {
      const auto same = std::ranges::find(merged, mark.group, &group_mark::group);
      if (same == merged.end()) {
        merged.push_back(mark);
      } else {
        same->token += mark.token;
      }
      mark.token = 0;
    }
    by_id.emplace_back(part.item.id(), std::move(part));
  }
  std::ranges::sort(by_id, [](const auto& left, const auto& right) {
    return strverscmp(left.first.c_str(), right.first.c_str()) < 0;
  });
  for (std::size_t position = 0; position < parts.size(); ++position) {
    parts[position] = std::move(by_id[position].second);
  }
  parts.front().marks = std::move(merged);
  for (task_envelope& part : parts.subspan(1)) {
    for (const order_span& span : std::exchange(part.spans, {})) {
      results.gaps.push_back({span.orderer, span.from, span.to, part.epoch});
    }
  }
}

void output_router::open_groups(std::vector<group_mark>& marks) {
  for (const stage_id gatherer : originates_) {
    if (std::ranges::count(marks, gatherer, &group_mark::gatherer) == 0) {
      marks.push_back({.gatherer = gatherer, .group = random()});
    }
  }
}

// An output made afresh has the first input's place in the stream, but takes no field that could be
// another input's.
void output_router::adopt(task& item, step_inputs& inputs, step_batch_results& results) const {
  // Refused for a batch of any size, so that the mistake does not wait for a busy moment to show.
  if (stage_.batch > 1 && !stage_.gathered_by.empty()) {
    throw std::logic_error(fmt::format(
        R"("{}" gathers this stage's outputs, so each must be made from its input with derive())",
        plan_.stages[stage_.gathered_by.front()].name));
  }
  if (stage_.batch > 1 && stage_.reply && !stage_.gather) {
    throw std::logic_error(
        "its batches mix callers' requests, so each output must be made from its input with "
        "derive()");
  }
  if (stage_.batch > 1 && !stage_.askers.empty()) {
    throw std::logic_error(
        "its batches mix other stages' questions, so each output must be made from its input with "
        "derive()");
  }
  if (inputs.oldest_epoch < inputs.newest_epoch && !stage_.kind.is_stateful) {
    results.spoilt_epoch = std::max(results.spoilt_epoch, inputs.newest_epoch - 1);
  }
  if (stage_.takes_groups) {
    inherit_common_fields(item, inputs.tasks);
  } else if (stage_.batch == 1) {
    task_access::inherit_fields(item, inputs.tasks.front());
  }
}

void output_router::stamp(task& item, std::span<const versioned_task> leaders) const {
  for (std::size_t position = 0; position < leaders.size(); ++position) {
    set_stamp(item, stage_.follows[position].name, leaders[position].version);
  }
}

bool output_router::cut_reply(const origin& from, descent of, stage_id consumer, task& sent) {
  if (!plan_.stages[consumer].leads_to_caller()) {
    return !stage_.is_resident;
  }
  // Only a later consumer or output could need a part of the span.
  const auto is_later = [&](const planned_output& way) {
    return std::ranges::any_of(way.consumers, [&](stage_id other) {
      return other > consumer && plan_.stages[other].leads_to_caller();
    });
  };
  const bool takes_rest = (from.is_only_output || stage_.kind.is_source) &&
                          std::ranges::none_of(stage_.outputs, is_later);
  if (std::optional<reply_span>& rest = of.parent.in_reply) {
    const reply_span own{rest->from, takes_rest ? rest->to : random() >> 2 | 2};
    set_reply_span(sent, own);
    rest->from = own.to;
  }
  return true;
}

void output_router::share_out(input_record& from, stage_id consumer, task_envelope& to) {
  const planned_stage& next = plan_.stages[consumer];
  for (group_mark& mark : from.marks) {
    if (mark.gatherer == consumer || std::ranges::count(next.gathered_by, mark.gatherer) > 0) {
      to.marks.push_back({mark.gatherer, mark.group, random()});
      mark.token -= to.marks.back().token;
    }
  }
  for (order_span& span : from.spans) {
    if (span.orderer == consumer || std::ranges::binary_search(next.ordered_by, span.orderer)) {
      to.spans.push_back({span.orderer, span.from, random() & ~source_joint_bit});
      span.from = to.spans.back().to;
    }
  }
}

bool output_router::take_stated_id(task& item, const task& input) const {
  std::string id = stage_.gets_blocks ? take_text(item, id_field) : std::string();
  if (id.empty()) {
    return false;
  }
  give_id(item, std::move(id), name_, input);
  return true;
}

// What a step does to most tasks, so it is spared an allocation. False if it cannot be.
bool output_router::extend_lineage(task& item, const task& input) {
  // Trails are never freed, and a graph of many forks has very many.
  constexpr std::size_t most_trails = 16;
  const auto& link = task_access::lineage_of(input);
  const bool is_inherited = task_access::lineage_of(item) == link;
  if (link.use_count() != (is_inherited ? 2 : 1)) {
    return false;
  }
  detail::wait_for_former_owners(link);
  auto known = std::ranges::find(trails_, link->since, [](const auto& each) { return each.first; });
  if (known == trails_.end()) {
    if (trails_.size() == most_trails) {
      return false;
    }
    known = trails_.emplace(known, link->since, detail::lasting_trail(link->since, name_));
  }
  const_cast<detail::lineage&>(*link).since = known->second;
  if (!is_inherited) {
    task_access::set_lineage(item, link);
  }
  return true;
}

void output_router::add_to_lineage(task& item, const task& input, std::uint64_t ordinal) const {
  const auto& parent = task_access::lineage_of(input);
  task_access::set_lineage(item,
                           gpu::make_small<detail::lineage>(detail::lineage{.parent = parent,
                                                                            .sender = name_,
                                                                            .ordinal = ordinal,
                                                                            .index = parent->index,
                                                                            .due = parent->due}));
}

void output_router::begin_lineage(task& item, const origin& from, input_record& own,
                                  step_batch_results& results) {
  auto made = gpu::make_small<detail::lineage>();
  detail::lineage& link = *made;
  task_access::set_lineage(item, std::move(made));
  link.sender = name_;
  const std::uint64_t rows = stage_.sends_blocks ? rows_in(item) : 1;
  const std::uint64_t number = std::exchange(own_outputs_, own_outputs_ + rows);
  own.epoch = from.epoch;
  own.outputs = 1;
  if (!stage_.kind.is_source) {
    link.spelt_id = fmt::format("{}.{}-{}-{}", *name_, from.call, instance_name_, number);
    link.due = from.now;
    return;
  }
  link.ordinal = link.index = number;
  if (stage_.kind.traits.live && !generation_name_.empty()) {
    link.spelt_id = fmt::format("{}.{}{}", *name_, generation_name_, number);
  }
  if (stage_.sends_blocks) {
    link.spelt_id = take_text(item, id_field);
    results.more_rows.emplace_back(from.epoch, rows - 1);
  }
  link.due = due_.value_or(from.now);
  results.latencies.push_back(from.now - link.due);
  open_groups(own.marks);
  own.in_reply = stage_.takes_requests() ? reply_span_of(item) : std::nullopt;
  for (const stage_id orderer : stage_.ordered_by) {
    own.spans.push_back({orderer, joint_before(id_, number), joint_before(id_, number + rows)});
  }
}

void output_router::expect_whole_replay() const {
  if (digest_ && committed_digest_ && (is_replaying() || digest_ != committed_digest_)) {
    throw std::runtime_error(fmt::format(
        "it was run again from its start, and its first {} tasks are not those that were "
        "committed. Make it give the same tasks in the same order, give it `save` and `restore`, "
        "or state that it is live. To go on as it is, resume with --accept-changes.",
        replayed_until_));
  }
}

std::size_t output_router::route(std::size_t output, task item, const origin& from,
                                 step_batch_results& results) {
  if (digest_) {
    digest_ = fold_task(*digest_ + output, item);
  }
  if (is_replaying()) {
    own_outputs_ += rows_in(item);
    // A drain may end it before it has caught up, and its followers may have no version yet.
    if (!stage_.outputs[output].followers.empty() && from.call == std::string_view("finish")) {
      results.publications.emplace_back(output, std::move(item));
    }
    if (!is_replaying()) {
      expect_whole_replay();
      results.replay_digest = digest_;
    }
    return 0;
  }
  results.replay_digest = digest_;
  if (from.inputs.size() > 0) {
    return route_from_input(output, item, from, results);
  }
  input_record own;
  begin_lineage(item, from, own, results);
  const std::size_t bytes = send(output, item, from, {own, from.epoch}, results);
  spend(own, results);
  return bytes;
}

std::size_t output_router::route_from_input(std::size_t output, task& item, const origin& from,
                                            step_batch_results& results) {
  step_inputs& inputs = from.inputs;
  const std::optional<std::size_t> parent = inputs.parents.find(inputs.tasks, item);
  if (!parent) {
    adopt(item, inputs, results);
  }
  const task& input = inputs.tasks[parent.value_or(0)];
  input_record& record = inputs.records[parent.value_or(0)];
  const std::uint64_t ordinal = record.outputs++;
  if (ordinal < record.outputs_sent) {
    return 0;
  }
  if (!take_stated_id(item, input) &&
      (!from.is_only_output || ordinal > 0 || !extend_lineage(item, input))) {
    add_to_lineage(item, input, ordinal);
  }
  if (stage_.reads_splits) {
    open_groups(record.marks);
  }
  if (stage_.gates_for) {
    record.spans.push_back(
        {*stage_.gates_for, joint_before(id_, own_outputs_), joint_before(id_, own_outputs_ + 1)});
    ++own_outputs_;
  }
  // The first part of a group has the tokens and spans of all.
  descent of{stage_.gather ? inputs.records.front() : record,
             parent ? record.epoch : inputs.oldest_epoch};
  // What a stateful stage emits follows from its state as much as from its input.
  of.epoch = stage_.kind.is_stateful ? from.epoch : of.epoch;
  of.bytes = from.leaders.empty() && task_access::share_content(item, input) ? record.bytes : 0;
  if (record.questions) {
    record.questions->stamp(item);
  }
  if (!stage_.askers.empty() && is_question(input)) {
    item.remove_field(question_field);
    of.is_question = true;
  }
  const std::size_t bytes = send(output, item, from, of, results);
  if (stage_.reads_splits) {  // As for any source, each output is a group of its own.
    spend({.marks = std::exchange(record.marks, {}), .epoch = record.epoch}, results);
  }
  if (record.is_noted) {
    if (stage_.gather) {
      note(inputs.tasks.front(), inputs.records.front(), results);
    }
    note(input, record, results);
  }
  return bytes;
}

std::size_t output_router::send(std::size_t output, task& item, const origin& from, descent of,
                                step_batch_results& results) {
  if (!from.leaders.empty()) {
    stamp(item, from.leaders);
  }
  const planned_output& way = stage_.outputs[output];
  const std::size_t bytes = of.bytes > 0 ? of.bytes : task_access::weight_bytes(item);
  results.emitted += stage_.sends_blocks ? rows_in(item) : 1;
  if (of.is_question && output == 0) {
    of.parent.answer.push_back(std::move(item));
    return bytes;
  }
  if (!way.followers.empty()) {
    results.publications.emplace_back(output, item);
  }
  const bool is_for_caller = of.parent.in_reply || (stage_.is_resident && request_number(item));
  for (const stage_id consumer : way.consumers) {
    task copy = consumer != way.consumers.back() ? item : std::exchange(item, {});
    if (is_for_caller && !cut_reply(from, of, consumer, copy)) {
      continue;
    }
    of.parent.last_delivery = results.deliveries.size();
    auto& [addressee, sent] = results.deliveries.emplace_back();
    addressee = consumer;
    sent.item = std::move(copy);
    sent.bytes = bytes;
    sent.epoch = of.epoch;
    if (!of.parent.marks.empty() || !of.parent.spans.empty()) {
      share_out(of.parent, consumer, sent);
    }
  }
  return bytes;
}

void output_router::leave(task rest, step_inputs& inputs, step_batch_results& results) {
  task& input = inputs.tasks.back();
  input_record& record = inputs.records.back();
  if (std::exchange(record.is_noted, false)) {
    results.notes.push_back({{.item = input}, input_note::state::finished});
  }
  std::string id = take_text(rest, id_field);
  give_id(rest, std::move(id), task_access::lineage_of(input)->last_sender(), input);
  input = std::move(rest);
  inputs.parents.reset();
  record.outputs = record.outputs_sent = record.failed_tries = 0;
}

void output_router::close(step_inputs& inputs, step_batch_results& results) {
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    const input_record& input = inputs.records[position];
    spend(input, results);
    results.retire(input.epoch);
    if (input.is_noted) {
      results.notes.push_back({{.item = inputs.tasks[position]}, input_note::state::finished});
    }
  }
  inputs.clear();
}

}  // namespace spillway
