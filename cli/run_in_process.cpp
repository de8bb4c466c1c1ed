#include <nlohmann/json.hpp>
#include <spillway/error.hpp>
#include <spillway/run.hpp>

#include "cli/terminal_text.hpp"
#include "deploy/core_assignment.hpp"
#include "deploy/descriptor.hpp"
#include "deploy/run_folder.hpp"
#include "gpu/device.hpp"
#include "runtime/node/node.hpp"
#include "runtime/observation/report.hpp"
#include "runtime/pipeline/planner.hpp"

namespace spillway {
namespace {

void show(const std::string& line) {
  deploy::write_all(STDERR_FILENO, cli::printable_lines(line) + '\n');
}

json run_node(const plan& planned, const node_settings& settings) {
  try {
    node only(planned, settings, {.progress = [](const json&) {}, .notice = show});
    only.start({only.address()});
    return only.wait();
  } catch (const std::exception& error) {
    return make_report(planned, {}, settings.cores_in_run, run_status::failed, error.what());
  }
}

}  // namespace

json run(const pipeline& stages, const run_options& settings) {
  const auto cores = deploy::assign_cores(gpu::host_device(), 1, settings.cores);
  cluster_shape cluster = cores.shape();
  cluster.memory_cap_bytes = settings.memory_bytes;
  const plan planned = make_plan(stages, cluster, {}, deploy::deal_gpus);
  const deploy::run_folder folder(settings.out);
  if (cores.warning) {
    show(*cores.warning);
  }
  json report = run_node(
      planned,
      {.cores = cores.by_rank.front(), .cores_in_run = cores.distinct, .out = folder.path()});
  try {
    folder.write_report(report);
  } catch (const std::system_error& error) {
    throw run_error(report.value("error", error.what()));
  }
  if (report.at("status") == "failed") {
    throw run_error(report.at("error").get<std::string>());
  }
  return report;
}

}  // namespace spillway
