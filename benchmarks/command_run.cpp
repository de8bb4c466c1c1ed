#include "benchmarks/command_run.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "gpu/device.hpp"

namespace spillway::bench {
namespace {
namespace fs = std::filesystem;

words command_line(const fs::path& file, const words& flags, std::vector<int> cores) {
  const std::vector<int> available = gpu::host_device().partitions;
  if (available.size() < 2) {
    throw std::runtime_error("the benchmarks need two cores");
  }
  for (int& core : cores) {
    core = available[core];
  }
  words line{"/usr/bin/env",
             "CUDA_VISIBLE_DEVICES=",
             "taskset",
             "--cpu-list",
             fmt::to_string(fmt::join(cores, ",")),
             test::spillway_program(),
             "run",
             file,
             "--out",
             "run"};
  line.insert(line.end(), flags.begin(), flags.end());
  return line;
}

}  // namespace

fs::path pipeline_file(const std::string& name) {
  return test::source_dir() / "benchmarks/pipelines" / (name + ".toml");
}

pipeline_run::pipeline_run(const fs::path& file, const words& flags, const std::vector<int>& cores)
    : command_(command_line(file, flags, cores), scratch_.path()) {}

fs::path pipeline_run::finish() {
  if (!result_) {
    result_ = command_.wait();
  }
  if (result_->status != 0) {
    throw std::runtime_error(result_->err);
  }
  return scratch_.path() / "run";
}

json pipeline_run::report() { return test::read_json(finish() / "report.json"); }

double pipeline_run::peak_mebibytes() {
  finish();
  return static_cast<double>(result_->peak_resident_bytes) / (1 << 20);
}

json report_of(const std::string& name, const words& flags) {
  return pipeline_run(pipeline_file(name), flags).report();
}

double number(const json& value) { return value.get<double>(); }

}  // namespace spillway::bench
