#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/support/command.hpp"

namespace spillway::bench {

using words = std::vector<std::string>;

/// A file of benchmarks/pipelines, without its extension.
std::filesystem::path pipeline_file(const std::string& name);

/// A pipeline that has been started through the command, with GPUs hidden.
class pipeline_run {
 public:
  /// `cores` are positions among those that this process may use.
  pipeline_run(const std::filesystem::path& file, const words& flags,
               const std::vector<int>& cores = {0, 1});

  /// Each waits for the run, and throws if it fails. This one returns its folder.
  std::filesystem::path finish();
  json report();
  /// The resident memory of the largest of its processes.
  double peak_mebibytes();

 private:
  test::scratch_folder scratch_;
  test::running_command command_;
  std::optional<test::command_result> result_;
};

json report_of(const std::string& name, const words& flags = {});
double number(const json& value);

}  // namespace spillway::bench
