#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/support/command.hpp"

namespace spillway::test {

using testing::AllOf;
using testing::HasSubstr;

/// A folder to write inputs in and run commands from. Each run gets a run folder of its own.
class lab_fixture : public testing::Test {
 protected:
  using words = std::vector<std::string>;

  command_result call(words line, const words& flags = {}) {
    out = folder.path() / fmt::format("out{}", ++runs_);
    line.insert(line.end(), flags.begin(), flags.end());
    line.insert(line.end(), {"--out", out});
    return run_spillway(line, folder.path());
  }

  /// The report of a command that must succeed.
  json report_of(const words& line, const words& flags = {}) {
    if (const command_result result = call(line, flags); result.status != 0) {
      throw std::runtime_error(result.err);
    }
    return read_json(out / "report.json");
  }

  /// On two cores, whatever the host has, unless `flags` name a cluster file.
  json simulate(const std::string& pipeline, words flags = {}) {
    if (std::ranges::count(flags, "--cluster") + std::ranges::count(flags, "--cores") == 0) {
      flags.insert(flags.end(), {"--cores", "2"});
    }
    return report_of({"sim", folder.write("pipeline.toml", pipeline)}, flags);
  }

  words on_cluster(const std::string& described) {
    return {"--cluster", folder.write("cluster.toml", described)};
  }

  static std::string example(const std::string& name) {
    return source_dir() / "examples/policies" / name;
  }

  static double figure(const json& report, const std::string& pointer) {
    return report.at(json::json_pointer(pointer));
  }

  scratch_folder folder;
  std::filesystem::path out;

 private:
  int runs_ = 0;
};

MATCHER_P2(ends_with_error, status, message, "") {
  return arg.status == status && testing::ExplainMatchResult(message, arg.err, result_listener);
}

}  // namespace spillway::test
