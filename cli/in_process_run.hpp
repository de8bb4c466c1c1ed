#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <spillway/run.hpp>
#include <string>

#include "deploy/run_folder.hpp"
#include "runtime/node/node.hpp"

namespace spillway::cli {

/// A run of one node inside this process.
class in_process_run {
 public:
  /// Plans the run, lets `amend` change or refuse the plan, and begins. Throws pipeline_error.
  in_process_run(const pipeline& stages, const run_options& settings,
                 const std::function<void(plan&)>& amend = {});

  /// Call once. Blocks until the run has ended, and returns its report or throws run_error.
  /// `on_end` gets the report before the steps that are still running are waited for.
  json wait(const std::function<void(const json&)>& on_end = {});
  /// From any thread: fails the run, unless it has ended.
  void abandon(const std::string& cause);

 private:
  plan plan_;
  node_settings settings_;
  std::unique_ptr<deploy::run_folder> folder_;
  /// Guards `node_`, which is null if it could not start and once the run has ended.
  std::mutex mutex_;
  std::unique_ptr<node> node_;
  std::string start_failure_;
};

}  // namespace spillway::cli
