#include "runtime/pipeline/stage_keys.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/pipeline/availability.hpp"
#include "runtime/pipeline/replica_needs.hpp"
#include "runtime/pipeline/stage_catalog.hpp"
#include "runtime/pipeline/stage_maker.hpp"
#include "runtime/pipeline/suggestion.hpp"

namespace spillway {
namespace {

constexpr std::size_t max_name_bytes = 200;
constexpr std::int64_t max_batch = 1'000'000;
constexpr std::int64_t max_queue_tasks = 1'000'000'000;
constexpr std::int64_t max_instances = 1'000'000;
constexpr double max_width = 1'000'000;

const std::vector<std::string>& stage_keys() {
  static const std::vector<std::string> keys{
      "uses",      "with",      "from",    "follows", "share",       "deadline",
      "batch",     "devices",   "memory",  "width",   "instances",   "replicas",
      "nodes",     "gather",    "key",     "ordered", "concurrency", "queue",
      "when_full", "isolation", "timeout", "retries", "on_failure"};
  return keys;
}

/// Names go into reports and ids, which are JSON.
bool is_printable(const std::string& name) {
  const auto dumped = [&](json::error_handler_t invalid_utf8) {
    return json(name).dump(-1, ' ', false, invalid_utf8);
  };
  return std::ranges::none_of(name, [](unsigned char letter) { return letter < ' '; }) &&
         dumped(json::error_handler_t::ignore) == dumped(json::error_handler_t::replace);
}

void check_name(const stage_entry& stage) {
  const std::string& name = stage.table->key();
  if (name.empty()) {
    stage.refuse({}, "a stage needs a name");
  }
  if (name.find('.') != std::string::npos) {
    stage.refuse({}, "a name cannot hold a dot, which marks an output. Use - or _ instead.");
  }
  if (name.size() > max_name_bytes || !is_printable(name)) {
    stage.refuse({},
                 fmt::format("a name must be printable UTF-8 of at most {} bytes", max_name_bytes));
  }
}

const detail::stage_type& type_of(const stage_entry& stage, const detail::description& described,
                                  const stage_catalog& catalog) {
  const auto uses = stage.find("uses");
  if (const auto own = described.types.find(stage.table->key()); own != described.types.end()) {
    if (uses) {
      uses->refuse("cannot be set, because the program defines this stage");
    }
    return own->second;
  }
  if (uses) {
    return catalog.find(*uses);
  }
  // A misspelt stage in `--set` makes a new one.
  std::vector<std::string> others = described.document.find("stages")->keys();
  std::erase(others, stage.table->key());
  const auto meant = nearest_name(stage.table->key(), others);
  stage.refuse({},
               fmt::format("it has no `uses`. Name a built-in stage or one from a plug-in.{}",
                           meant ? fmt::format(" Or did you mean the stage \"{}\"?", *meant) : ""));
}

void refuse_keys(const stage_entry& stage, std::initializer_list<std::string_view> keys,
                 std::string_view reason) {
  for (const std::string_view key : keys) {
    if (const auto value = stage.find(key)) {
      value->refuse(fmt::format("does not apply, because {}. Remove it.", reason));
    }
  }
}

void check_role(const stage_entry& stage) {
  const detail::stage_kind& kind = stage.planned.kind;
  const auto from = stage.find("from");
  if (kind.is_source && kind.takes_input) {
    stage.refuse("uses", "it has both `produce` and `step`. Split it into a source and a stage.");
  }
  if (kind.is_source) {
    refuse_keys(stage, {"from", "queue", "batch", "gather"}, "a source takes no tasks");
  } else if (!from || from->items().empty()) {
    stage.refuse("from", "it is not a source, so it needs `from`: the stage that feeds it");
  }
  if (kind.traits.only_waits) {
    refuse_keys(stage, {"share", "width", "devices"}, "this stage only waits and takes no core");
  }
}

void read_outputs(stage_entry& stage) {
  std::vector<planned_output>& outputs = stage.planned.outputs;
  outputs.emplace_back();
  for (const std::string& name : stage.planned.kind.traits.outputs) {
    if (std::ranges::count(outputs, name, &planned_output::name) > 0) {
      stage.refuse("uses", fmt::format("its traits name the output \"{}\", which is empty or "
                                       "repeated. Give each output a name of its own.",
                                       name));
    }
    outputs.push_back({.name = name});
  }
}

void read_needs(stage_entry& stage) {
  planned_stage& planned = stage.planned;
  if (const auto share = stage.find("share")) {
    planned.share = share->number();
    if (*planned.share <= 0 || *planned.share > 1) {
      share->must_be("a fraction above 0 and at most 1");
    }
  }
  if (const auto deadline = stage.find("deadline")) {
    planned.deadline = deadline->time_span();
    if (*planned.deadline == duration::zero()) {
      deadline->must_be("above 0");
    }
  }
  if (const auto memory = stage.find("memory")) {
    planned.memory_bytes = memory->byte_count();
  }
  if (const auto width = stage.find("width")) {
    if (width->number() <= 0 || width->number() > max_width) {
      width->must_be(fmt::format("a number of cores or GPUs above 0 and at most {}", max_width));
    }
    planned.width = static_cast<int>(std::ceil(width->number()));
  }
}

void read_instances(stage_entry& stage) {
  planned_stage& planned = stage.planned;
  const auto instances = stage.find("instances");
  if (instances) {
    planned.instances = instances->whole_number(1, max_instances);
  }
  const detail::stage_kind& kind = planned.kind;
  if (!kind.is_source && !kind.is_stateful && !kind.traits.only_waits) {
    return;
  }
  if (planned.instances > 1U) {
    instances->must_be(kind.is_source     ? "1 for a source"
                       : kind.is_stateful ? "1 for a stage that saves state"
                                          : "1 for a stage that only waits");
  }
  planned.instances = 1;
}

void read_intake(stage_entry& stage) {
  planned_stage& planned = stage.planned;
  if (const auto gather = stage.find("gather")) {
    if (!planned.kind.takes_batches) {
      gather->refuse("needs a stage whose step takes a batch, and this one's takes a single task");
    }
    refuse_keys(stage, {"batch"}, "a step of a stage that gathers takes one whole group");
  } else if (const auto batch = stage.find("batch")) {
    const auto tasks = static_cast<std::size_t>(batch->whole_number(1, max_batch));
    planned.batch = planned.kind.takes_batches ? tasks : 1;
    planned.batch_has_no_effect = planned.batch != tasks;
  } else if (planned.kind.takes_batches) {
    planned.batch = std::clamp<std::size_t>(planned.kind.traits.batch, 1, max_batch);
  }
  if (const auto queue = stage.find("queue"); queue && queue->is_text()) {
    planned.queue_bytes = queue->byte_count();
  } else if (queue) {
    planned.queue_tasks = queue->whole_number(1, max_queue_tasks);
  }
  if (const auto when_full = stage.find("when_full")) {
    std::ignore = when_full->one_of({"wait", "drop_oldest"});
  }
  if (const auto on_failure = stage.find("on_failure")) {
    std::ignore = on_failure->one_of({"stop", "skip"});
  }
}

}  // namespace

stage_entry read_stage(const setting& table, const detail::description& described,
                       const stage_catalog& catalog) {
  stage_entry stage{&table};
  check_name(stage);
  check_keys(setting_reader(table, stage.owner() + "it").table(), stage.owner(), stage_keys());
  refuse_unavailable(table, stage.owner());

  const detail::stage_type& type = type_of(stage, described, catalog);
  const auto uses = stage.find("uses");
  const auto with = stage.find("with");
  stage.planned.name = table.key();
  stage.planned.uses = uses ? uses->text() : "";
  stage.planned.kind = type.kind;
  stage.planned.make =
      stage_maker(table.key(), type, with ? with->table() : setting::table(table.where()));

  check_role(stage);
  read_outputs(stage);
  read_needs(stage);
  read_instances(stage);
  read_intake(stage);
  read_replicas(stage);
  return stage;
}

void check_options(const stage_entry& stage) { stage.planned.make.target<stage_maker>()->check(); }

}  // namespace spillway
