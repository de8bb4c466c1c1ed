#pragma once

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/support/command.hpp"

namespace spillway::test {

using words = std::vector<std::string>;

/// A folder to write a pipeline file in and run it from, with `out` as the run folder.
class command_fixture : public ::testing::Test {
 protected:
  /// Writes `source`, the stages in `middle`, and a sink. `arrivals` is the source's `with` table.
  /// The stages form a chain, and are named by the first word of each entry: "work uses = 'pass'".
  void write_chain(const std::string& arrivals, const words& middle) const;

  /// The command that runs the pipeline file.
  [[nodiscard]] words run_words(const words& flags = {}) const;
  [[nodiscard]] command_result run(const words& flags = {}) const;

  [[nodiscard]] json report() const { return read_json(out / "report.json"); }
  [[nodiscard]] std::vector<json> results() const { return read_json_lines(out / "results.jsonl"); }
  /// Waits for the sink's first line.
  [[nodiscard]] bool under_way() const;
  /// Waits for the file, in the run folder, and throws if it does not come.
  [[nodiscard]] pid_t pid_in(const std::string& name) const;
  /// The sink has each index below `count` once, and nothing else.
  void expect_every_index_once(std::size_t count) const;

  scratch_folder folder;
  std::filesystem::path file = folder.path() / "pipeline.toml";
  std::filesystem::path out = folder.path() / "out";
};

}  // namespace spillway::test
