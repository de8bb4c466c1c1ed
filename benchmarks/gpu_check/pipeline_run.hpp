#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "benchmarks/gpu_check/findings.hpp"
#include "benchmarks/gpu_check/first_gpu.hpp"

namespace spillway::gpu_check {

using nlohmann::json;

/// The devices that a run can see.
enum class hardware { host, gpu, two_gpus };

struct run_request {
  /// Of its run folder, and of its report among the check's details.
  std::string name;
  /// One of gpu-check's own pipelines, or an absolute path.
  std::filesystem::path pipeline;
  hardware sees = hardware::gpu;
  /// For `--set`, without the leading "stages.".
  std::vector<std::string> settings = {};
  std::vector<std::string> flags = {};
  int expected_status = 0;
};

/// A run of the `spillway` command, made by the constructor, which throws if it ends otherwise
/// than expected.
class pipeline_run {
 public:
  pipeline_run(findings& found, const run_request& request);

  [[nodiscard]] const json& report() const { return report_; }
  [[nodiscard]] const json& stage(const std::string& name) const;
  [[nodiscard]] double p99_ms(const std::string& stage_name) const;
  /// Files of the run folder.
  [[nodiscard]] json read(const std::string& file) const;
  [[nodiscard]] std::vector<json> read_lines(const std::string& file) const;

 private:
  std::filesystem::path folder_;
  json report_;
};

json read_json(const std::filesystem::path& file);

}  // namespace spillway::gpu_check
