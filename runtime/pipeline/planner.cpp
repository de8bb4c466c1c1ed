#include "runtime/pipeline/planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <spillway/error.hpp>

#include "runtime/memory/capacity.hpp"

#include "runtime/pipeline/definition.hpp"
#include "runtime/pipeline/description.hpp"
#include "runtime/pipeline/edges.hpp"
#include "runtime/pipeline/needs.hpp"
#include "runtime/pipeline/seating.hpp"
#include "runtime/pipeline/stage_catalog.hpp"
#include "runtime/pipeline/stage_keys.hpp"
#include "runtime/pipeline/stretching_queues.hpp"
#include "runtime/pipeline/toml_settings.hpp"
#include "runtime/scheduling/policy_choice.hpp"
#include "runtime/jobs/job_table.hpp"

namespace spillway {
namespace {

constexpr std::size_t max_stages = 10'000;

void apply_overrides(setting& document, const overrides& changes) {
  for (const std::string& assignment : changes.settings) {
    apply_assignment(document, assignment);
  }
  setting& header = document.find_or_set("pipeline", setting::table(document.where()));
  if (!changes.policy.empty()) {
    header.set("policy", {changes.policy, place("--policy " + changes.policy)});
  }
}

void read_header(const setting& header, plan& planned, stage_catalog& catalog) {
  constexpr std::string_view owner = "[pipeline]: ";
  check_keys(setting_reader(header, "pipeline").table(), owner,
             {"name", "policy", "policy_with", "placement", "plugins"});
  
  if (const setting* name = header.find("name")) {
    const setting_reader reader(*name, "the pipeline's name");
    planned.name = reader.text();
    if (planned.name.empty()) {
      reader.refuse("is empty. Give one, or remove the key to use the file's.");
    }
  }
  planned.policies = std::make_shared<policy_choice>(header, planned.jobs != nullptr);
 planned.policy = planned.policies->name;
  if (const setting* plugins = header.find("plugins")) {
    for (const setting_reader& entry : setting_reader(*plugins, "plugins").items()) {
      catalog.load_plugin(entry);
    }
  }
}

std::vector<stage_entry> read_stages(const detail::description& described,
                                     const stage_catalog& catalog) {
  const setting* tables = described.document.find("stages");
  if (tables != nullptr && !tables->is_table()) {
    setting_reader(*tables, "stages").must_be("tables with headers like [stages.NAME]");
  }
  if (tables == nullptr || tables->children().empty()) {
    described.document.where().refuse(
        "there are no stages. Add a source, such as [stages.source] with uses = \"arrivals\".");
  }
  if (tables->children().size() > max_stages) {
    tables->children()[max_stages].where().refuse(fmt::format(
        "a pipeline may have {} stages, and this has {}", max_stages, tables->children().size()));
  }
  std::vector<stage_entry> stages;
  for (const setting& table : tables->children()) {
    stages.push_back(read_stage(table, described, catalog));
  }
  return stages;
}

}  // namespace

plan make_plan(const pipeline& stages, const cluster_shape& cluster, const overrides& changes,
               const gpu_finder& find_gpus) {
  if (cluster.cores.empty() || std::ranges::min(cluster.cores) < 1) {
    throw pipeline_error("a run needs at least one node, and each node at least one core");
  }
  detail::description described = detail::pipeline_access::description_of(stages);
  if (!described.mistakes.empty()) {
    throw pipeline_error(described.mistakes.front());
  }
  apply_overrides(described.document, changes);
  check_keys(described.document, "at the top level ", {"pipeline", "stages", "jobs"});

  plan planned{.name = described.default_name, .cluster = cluster};
 const std::shared_ptr<job_setup> jobs = add_job_stages(described);
 planned.jobs = jobs;
  stage_catalog catalog;
  read_header(*described.document.find("pipeline"), planned, catalog);
  std::vector<stage_entry> entries = read_stages(described, catalog);
  connect(entries);
  if (find_gpus && std::ranges::any_of(entries, mentions_gpu)) {
    find_gpus(planned.cluster);
  }
  const std::vector<stage_needs> needs = check_needs(entries, planned.cluster);
  for (stage_entry& entry : entries) {
    define_stage(planned.definition, entry, check_options(entry), described.document.where());
    planned.stages.push_back(std::move(entry.planned));
  }
  seat_stages(planned, needs);
  for (stage_id stage = 0; stage < entries.size(); ++stage) {
    if (const auto cause = why_quota_cannot_be_met(planned, stage)) {
      entries[stage].refuse("memory", *cause);
    }
    if (planned.stages[stage].isolated && gpus_per_step(planned.stages[stage]) > 1) {
      entries[stage].refuse("width",
                            "a worker process holds one GPU, and its step takes several. Lower "
                            "its `width`, or remove its `isolation` and `timeout`.");
    }
  }
  mark_stretching_queues(planned.stages);
 check_device_policy(planned);
 if (jobs) {
 seat_jobs(*jobs, planned);
}
  return planned;
}

}  // namespace spillway
