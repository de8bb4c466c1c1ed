#include "runtime/testing/test_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <spillway/error.hpp>

#include "runtime/base/suggestion.hpp"
#include "runtime/planning/description.hpp"
#include "runtime/planning/planner.hpp"
#include "runtime/planning/stage_catalog.hpp"

namespace spillway {
namespace {

constexpr std::int64_t largest_group = 1'000'000;

struct feeder {
  static inline const stage_traits traits{.only_waits = true, .live = true};

  explicit feeder(feed* given) : tasks(given) {}

  void start(context& ctx) const { tasks->wake = ctx.waker(); }

  generator produce(context& ctx) const {
    for (;;) {
      for (const auto& [output, next] : std::exchange(tasks->waiting, {})) {
        ctx.emit(output, next);
      }
      if (tasks->has_ended) {
        co_return;
      }
      co_yield wait_until{never};
    }
  }

  feed* tasks;
};

const setting& find_stage(const detail::description& described, std::string_view name) {
  if (!described.mistakes.empty()) {
    throw pipeline_error(described.mistakes.front());
  }
  const setting* tables = described.document.find("stages");
  if (tables == nullptr || tables->children().empty()) {
    described.document.where().refuse("there is no stage to test");
  }
  const setting* found = name.empty() && tables->children().size() == 1
                             ? &tables->children().front()
                             : tables->find(name);
  if (found == nullptr) {
    described.document.where().refuse(
        fmt::format("there is no stage \"{}\" to test. {}", name, suggest(name, tables->keys())));
  }
  return *found;
}

detail::stage_kind kind_of(const setting& table, const detail::description& described) {
  if (const auto own = described.types.find(table.key()); own != described.types.end()) {
    return own->second.kind;
  }
  stage_catalog catalog;
  const setting* header = described.document.find("pipeline");
  if (const setting* plugins = header != nullptr ? header->find("plugins") : nullptr) {
    for (const setting_reader& entry : setting_reader(*plugins, "plugins").items()) {
      catalog.load_plugin(entry);
    }
  }
  const setting* uses = table.find("uses");
  if (uses == nullptr) {
    table.where().refuse(fmt::format("stage \"{}\" needs a `uses`", table.key()));
  }
  return catalog.find(setting_reader(*uses, fmt::format("stage \"{}\" uses", table.key()))).kind;
}

std::vector<std::string> names_in(const setting& table, const std::string& key) {
  std::vector<std::string> names;
  if (const setting* list = table.find(key)) {
    for (const setting_reader& item : setting_reader(*list, key).items()) {
      names.push_back(item.text());
    }
  }
  return names;
}

/// Without the keys that are about other stages, or about where it runs.
setting on_its_own(const setting& table, std::size_t inputs) {
  constexpr auto left_out = std::to_array<std::string_view>(
      {"asks", "devices", "gather", "instances", "isolation", "max_lag", "nodes", "replicas",
       "share", "timeout", "width"});
  setting kept = setting::table(table.where());
  for (const setting& entry : table.children()) {
    // Stand-ins are separate sources, among which there is no order.
    if (std::ranges::count(left_out, entry.key()) == 0 &&
        (entry.key() != "ordered" || inputs < 2)) {
      kept.set(entry.key(), entry);
    }
  }
  if (table.find("gather") != nullptr) {
    kept.set("batch", {largest_group, table.where()});
    kept.set("queue", {largest_group, table.where()});
  }
  return kept;
}

}  // namespace

std::pair<std::string, std::string> split_output(const std::string& spelt) {
  const std::size_t dot = spelt.find('.');
  return {spelt.substr(0, dot), dot == std::string::npos ? "" : spelt.substr(dot + 1)};
}

test_plan::test_plan(const pipeline& stages, std::string_view stage) {
  const detail::description& whole = detail::pipeline_access::description_of(stages);
  const setting& table = find_stage(whole, stage);
  const std::string& name = table.key();
  const place& where = table.where();
  const detail::stage_kind kind = kind_of(table, whole);
  inputs = names_in(table, "from");
  leaders = names_in(table, "follows");

  detail::description described = whole;
  setting& tables = described.document.set("stages", setting::table(where));
  setting& own = tables.set(name, on_its_own(table, inputs.size()));
  if (!kind.is_source) {
    own.set("instances", {std::int64_t{1}, where});
    if (inputs.empty()) {
      own.set("from", {inputs.emplace_back(name == "input" ? "source" : "input"), where});
    }
  }
  for (const auto* names : {&inputs, &leaders}) {
    for (const std::string& spelt : *names) {
      const auto [source, output] = split_output(spelt);
      if (source != name && !feeds.contains(source)) {
        tables.set(source, setting::table(where));
        described.types.insert_or_assign(source, detail::stage_type_of<feeder>(&feeds[source]));
      }
      if (source != name && !output.empty()) {
        auto& offered = described.types.at(source).kind.traits.outputs;
        std::erase(offered, output);
        offered.push_back(output);
      }
    }
  }
  std::vector<std::string> output_names = kind.traits.outputs;
  output_names.emplace_back();
  for (const std::string& output : output_names) {
    const std::string sink = fmt::format("the test's sink {}", outputs.size());
    tables.set(sink, setting::table(where))
        .set("from", {output.empty() ? name : fmt::format("{}.{}", name, output), where});
    detail::stage_type type =
        detail::stage_type_of_function([this, &kept = outputs[output]](const task& result) {
          kept.push_back(result);
          ++emitted;
        });
    type.kind.traits.only_waits = true;
    described.types.insert_or_assign(sink, std::move(type));
  }
  planned = make_plan(detail::pipeline_access::pipeline_of(std::move(described)), {{1}});
  tested = std::ranges::find(planned.stages, name, &planned_stage::name) - planned.stages.begin();
  planned.stages[tested].takes_groups = table.find("gather") != nullptr;
}

}  // namespace spillway
