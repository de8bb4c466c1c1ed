#include "cli/in_process_run.hpp"

#include <nlohmann/json.hpp>
#include <spillway/error.hpp>

#include "cli/terminal_text.hpp"
#include "deploy/core_assignment.hpp"
#include "deploy/descriptor.hpp"
#include "gpu/device.hpp"
#include "runtime/host/limits.hpp"
#include "runtime/observation/report.hpp"
#include "runtime/pipeline/planner.hpp"

namespace spillway {
namespace cli {
namespace {

void show(const std::string& line) {
  deploy::write_all(STDERR_FILENO, printable_lines(line) + '\n');
}

}  // namespace

in_process_run::in_process_run(const pipeline& stages, const run_options& settings,
                               const std::function<void(plan&)>& amend) {
  const auto cores = deploy::assign_cores(gpu::host_device(), 1, settings.cores);
  cluster_shape cluster = cores.shape();
  cluster.memory_cap_bytes = settings.memory_bytes;
  plan_ = make_plan(stages, cluster, {}, deploy::deal_gpus);
  if (amend) {
    amend(plan_);
  }
  folder_ = std::make_unique<deploy::run_folder>(settings.out);
  if (cores.warning) {
    show(*cores.warning);
  }
  settings_ = {
      .cores = cores.by_rank.front(), .cores_in_run = cores.distinct, .out = folder_->path()};
  try {
    node_ = std::make_unique<node>(plan_, settings_,
                                   node_observer{.progress = [](const json&) {}, .notice = show});
    node_->start({node_->address()});
  } catch (const std::exception& error) {
    node_.reset();
    start_failure_ = explain(error);
  }
}

json in_process_run::wait(const std::function<void(const json&)>& on_end) {
  json report =
      node_ ? node_->wait()
            : make_report(plan_, {}, settings_.cores_in_run, run_status::failed, start_failure_);
  if (on_end) {
    on_end(report);
  }
  std::unique_lock lock(mutex_);
  std::unique_ptr<node> ended = std::move(node_);
  lock.unlock();
  ended.reset();
  try {
    folder_->write_report(report);
  } catch (const std::system_error& error) {
    throw run_error(report.value("error", explain(error)));
  }
  if (report.at("status") == "failed") {
    throw run_error(report.at("error").get<std::string>());
  }
  return report;
}

void in_process_run::abandon(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (node_) {
    node_->lose(0, cause);
  }
}

}  // namespace cli

json run(const pipeline& stages, const run_options& settings) {
  return cli::in_process_run(stages, settings).wait();
}

}  // namespace spillway
