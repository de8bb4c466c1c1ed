#include "runtime/planning/edges.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <queue>
#include <set>

#include "runtime/base/suggestion.hpp"

namespace spillway {
namespace {

constexpr std::size_t max_gatherers_of_a_stage = 64;
constexpr std::size_t max_ordered_below_a_stage = 64;

/// Resolves "stage" and "stage.output" to positions in the stages' present order.
class directory {
 public:
  explicit directory(const std::vector<stage_entry>& stages) : stages_(stages) {
    for (stage_id id = 0; id < stages.size(); ++id) {
      ids_.emplace(stages[id].planned.name, id);
    }
  }

  [[nodiscard]] followed_output resolve(const setting_reader& reference) const {
    const std::string name = reference.text();
    const std::size_t dot = name.find('.');
    const std::string stage = name.substr(0, dot);
    const auto found = ids_.find(stage);
    if (found == ids_.end()) {
      std::vector<std::string> known;
      known.reserve(stages_.size());
      for (const stage_entry& other : stages_) {
        known.push_back(other.planned.name);
      }
      reference.refuse(fmt::format("names \"{}\", but there is no such stage. {}", stage,
                                   suggest(stage, known)));
    }
    if (dot == std::string::npos) {
      return {found->second, 0, name};
    }
    const std::vector<std::string>& outputs = stages_[found->second].planned.kind.traits.outputs;
    const std::string output = name.substr(dot + 1);
    const auto position = std::ranges::find(outputs, output);
    if (position == outputs.end()) {
      reference.refuse(fmt::format(
          "names \"{}\", but \"{}\" has no such output. {}", name, stage,
          outputs.empty() ? fmt::format("It has only its main one: write \"{}\".", stage)
                          : suggest(output, outputs)));
    }
    return {found->second, static_cast<std::size_t>(position - outputs.begin()) + 1, name};
  }

  /// The outputs that `key` names, each once.
  [[nodiscard]] std::vector<followed_output> resolve_all(const stage_entry& stage,
                                                         std::string_view key) const {
    std::vector<followed_output> outputs;
    if (const auto references = stage.find(key)) {
      std::set<std::string> seen;
      for (const setting_reader& reference : references->items()) {
        if (seen.insert(reference.text()).second) {
          outputs.push_back(resolve(reference));
        }
      }
    }
    return outputs;
  }

 private:
  const std::vector<stage_entry>& stages_;
  std::map<std::string, stage_id> ids_;
};

bool names_stage(const std::optional<setting_reader>& list, const std::string& name) {
  return list && std::ranges::count(list->items(), name, &setting_reader::text) > 0;
}

/// Every stage that is still `waiting` has an input that is too, so walking back meets a cycle.
[[noreturn]] void refuse_cycle(const std::vector<stage_entry>& stages,
                               const std::vector<std::vector<followed_output>>& inputs,
                               const std::vector<std::size_t>& waiting) {
  const auto previous = [&](stage_id id) {
    return std::ranges::find_if(inputs[id],
                                [&](const auto& input) { return waiting[input.stage] > 0; })
        ->stage;
  };
  stage_id start =
      std::ranges::find_if(waiting, [](std::size_t left) { return left > 0; }) - waiting.begin();
  for (std::vector<bool> seen(stages.size()); !seen[start]; start = previous(start)) {
    seen[start] = true;
  }
  std::vector<std::string_view> cycle{stages[start].planned.name};
  for (stage_id id = previous(start); id != start; id = previous(id)) {
    cycle.emplace_back(stages[id].planned.name);
  }
  cycle.emplace_back(stages[start].planned.name);
  for (stage_id id = start, left = cycle.size(); left-- > 0; id = previous(id)) {
    if (const stage_entry& before = stages[previous(id)];
        names_stage(before.find("asks"), stages[id].planned.name)) {
      before.refuse(
          "asks",
          fmt::format(R"(it asks "{}", which may be waiting for it in turn, so the two )"
                      "could deadlock: {}. Remove one of those edges.",
                      stages[id].planned.name, fmt::join(cycle.rbegin(), cycle.rend(), " -> ")));
    }
  }
  stages[start].refuse(
      "from", fmt::format("`from` edges form a cycle: {}. Remove one, or make it `follows`.",
                          fmt::join(cycle.rbegin(), cycle.rend(), " -> ")));
}

void sort_by_flow(std::vector<stage_entry>& stages) {
  const directory names(stages);
  // A stage that is asked comes after its askers, as if they fed it.
  std::vector<std::vector<followed_output>> inputs(stages.size());
  for (stage_id id = 0; id < stages.size(); ++id) {
    for (const followed_output& asked : names.resolve_all(stages[id], "asks")) {
      inputs[asked.stage].push_back({id});
    }
  }
  std::vector<std::vector<stage_id>> consumers(stages.size());
  std::vector<std::size_t> waiting;
  std::priority_queue<stage_id, std::vector<stage_id>, std::greater<>> ready;
  for (stage_id id = 0; id < stages.size(); ++id) {
    std::ranges::copy(names.resolve_all(stages[id], "from"), std::back_inserter(inputs[id]));
    if (inputs[id].empty() && !stages[id].planned.kind.is_source) {
      stages[id].refuse("from", "it is not a source, so it needs `from`: the stage that feeds it");
    }
    waiting.push_back(inputs[id].size());
    for (const followed_output& input : inputs[id]) {
      consumers[input.stage].push_back(id);
    }
    if (waiting[id] == 0) {
      ready.push(id);
    }
  }
  std::vector<stage_entry> sorted;
  while (!ready.empty()) {
    const stage_id id = ready.top();
    ready.pop();
    sorted.push_back(stages[id]);
    for (const stage_id consumer : consumers[id]) {
      if (--waiting[consumer] == 0) {
        ready.push(consumer);
      }
    }
  }
  if (sorted.size() < stages.size()) {
    refuse_cycle(stages, inputs, waiting);
  }
  stages = std::move(sorted);
}

void link(std::vector<stage_entry>& stages, const directory& names, stage_id id) {
  planned_stage& stage = stages[id].planned;
  std::set<stage_id> senders;
  for (const followed_output& input : names.resolve_all(stages[id], "from")) {
    stages[input.stage].planned.outputs[input.output].consumers.push_back(id);
    if (senders.insert(input.stage).second) {
      stage.inputs.push_back(input.stage);
    }
  }
  for (const followed_output& asked : names.resolve_all(stages[id], "asks")) {
    if (asked.output != 0) {
      stages[id].find("asks")->must_be("stages, not their outputs");
    }
    stage.asks.push_back(asked.stage);
    stages[asked.stage].planned.askers.push_back(id);
  }
  stage.follows = names.resolve_all(stages[id], "follows");
  for (const followed_output& leader : stage.follows) {
    if (leader.stage == id) {
      stages[id].refuse("follows",
                        "it follows itself, so it would wait for its own first output. "
                        "Keep that value in the stage instead.");
    }
    stages[leader.stage].planned.outputs[leader.output].followers.push_back(id);
  }
  if (const auto gather = stages[id].find("gather")) {
    const followed_output origin = names.resolve(*gather);
    if (origin.output != 0) {
      gather->must_be("a stage, not one of its outputs");
    }
    stage.gather = origin.stage;
  }
}

/// The stages upstream of `last` that come no earlier than `first`.
std::set<stage_id> upstream_between(const std::vector<stage_entry>& stages, stage_id first,
                                    stage_id last) {
  std::set<stage_id> found;
  for (std::vector<stage_id> pending{last}; !pending.empty();) {
    const planned_stage& stage = stages[pending.back()].planned;
    pending.pop_back();
    for (const stage_id input : stage.inputs) {
      if (input >= first && found.insert(input).second) {
        pending.push_back(input);
      }
    }
  }
  return found;
}

void mark_scope(std::vector<stage_entry>& stages, stage_id gatherer) {
  const stage_id origin = *stages[gatherer].planned.gather;
  const std::string& origin_name = stages[origin].planned.name;
  const auto is_in_scope = [&](stage_id id) {
    const std::vector<stage_id>& gatherers = stages[id].planned.gathered_by;
    return !gatherers.empty() && gatherers.back() == gatherer;
  };
  for (const stage_id id : upstream_between(stages, origin, gatherer)) {
    planned_stage& stage = stages[id].planned;
    if (id == origin || std::ranges::any_of(stage.inputs, is_in_scope)) {
      stage.gathered_by.push_back(gatherer);
    }
    if (stage.gathered_by.size() > max_gatherers_of_a_stage) {
      stages[gatherer].refuse("gather",
                              fmt::format("at most {} stages may gather what \"{}\" emits",
                                          max_gatherers_of_a_stage, stage.name));
    }
  }
  if (!is_in_scope(origin)) {
    stages[gatherer].refuse(
        "gather", fmt::format("it gathers \"{}\", which is not upstream of it. Name the stage that "
                              "splits a task into the parts.",
                              origin_name));
  }
  for (const stage_id input : stages[gatherer].planned.inputs) {
    if (!is_in_scope(input)) {
      stages[gatherer].refuse(
          "gather",
          fmt::format("it gathers \"{}\", but its input \"{}\" does not descend from that. "
                      "Gather a stage that is upstream of all its inputs.",
                      origin_name, stages[input].planned.name));
    }
  }
}

void check_nesting(const std::vector<stage_entry>& stages, const stage_entry& inner) {
  const planned_stage& origin = stages[*inner.planned.gather].planned;
  for (const stage_id outer : inner.planned.gathered_by) {
    if (!std::ranges::binary_search(origin.gathered_by, outer)) {
      const planned_stage& around = stages[outer].planned;
      inner.refuse(
          "gather",
          fmt::format("it is within what \"{}\" gathers, which begins at \"{}\", but it "
                      "gathers \"{}\", further upstream. Gathers must nest or not overlap.",
                      around.name, stages[*around.gather].planned.name, origin.name));
    }
  }
}

void mark_ordered_scopes(std::vector<stage_entry>& stages) {
  for (stage_id id = 0; id < stages.size(); ++id) {
    if (!stages[id].planned.ordered) {
      continue;
    }
    for (const stage_id upstream : upstream_between(stages, 0, id)) {
      planned_stage& stage = stages[upstream].planned;
      stage.ordered_by.push_back(id);
      if (stage.ordered_by.size() > max_ordered_below_a_stage) {
        stages[id].refuse("ordered", fmt::format("at most {} stages below \"{}\" may be ordered",
                                                 max_ordered_below_a_stage, stage.name));
      }
    }
  }
}

void mark_commit_groups(std::vector<stage_entry>& stages) {
  const auto first_of = [&](stage_id id) {
    while (stages[id].planned.commit_group != id) {
      id = stages[id].planned.commit_group;
    }
    return id;
  };
  for (stage_id id = 0; id < stages.size(); ++id) {
    stages[id].planned.commit_group = id;
    std::vector<stage_id> senders = stages[id].planned.inputs;
    std::ranges::copy(stages[id].planned.askers, std::back_inserter(senders));
    for (const stage_id input : senders) {
      const stage_id own = first_of(id);
      const stage_id other = first_of(input);
      stages[std::max(own, other)].planned.commit_group = std::min(own, other);
    }
  }
  for (stage_id id = 0; id < stages.size(); ++id) {
    stages[id].planned.commit_group = first_of(id);
  }
}

}  // namespace

void connect(std::vector<stage_entry>& stages) {
  sort_by_flow(stages);
  const directory names(stages);
  for (stage_id id = 0; id < stages.size(); ++id) {
    link(stages, names, id);
    if (stages[id].planned.gather) {
      mark_scope(stages, id);
    }
  }
  for (const stage_entry& stage : stages) {
    if (stage.planned.gather) {
      check_nesting(stages, stage);
    }
  }
  mark_ordered_scopes(stages);
  mark_commit_groups(stages);
}

}  // namespace spillway
