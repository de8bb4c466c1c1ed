#include "benchmarks/gpu_check/pipeline_run.hpp"

#include <fmt/format.h>

#include <fstream>

#include "benchmarks/gpu_check/child_process.hpp"
#include "benchmarks/gpu_check/layout.hpp"

namespace spillway::gpu_check {
namespace {

std::string visible_devices(hardware seen) {
  if (seen != hardware::two_gpus) {
    return seen == hardware::gpu ? first_gpu().uuid : "";
  }
  const std::vector<gpu::device> gpus = gpu::find_gpus().gpus;
  if (gpus.size() < 2) {
    throw skipped(fmt::format("it needs two GPUs, and Spillway sees {}", gpus.size()));
  }
  return gpus[0].uuid + ',' + gpus[1].uuid;
}

}  // namespace

pipeline_run::pipeline_run(findings& found, const run_request& request)
    : folder_(found.folder() / request.name) {
  std::vector<std::string> words{"CUDA_VISIBLE_DEVICES=" + visible_devices(request.sees),
                                 built_path("bin/spillway"),
                                 "run",
                                 source_path("benchmarks/gpu_check/pipelines") / request.pipeline,
                                 "--out",
                                 folder_};
  words.insert(words.end(), request.flags.begin(), request.flags.end());
  for (const std::string& setting : request.settings) {
    words.insert(words.end(), {"--set", "stages." + setting});
  }
  fmt::print("{}\n", fmt::join(words, " "));
  const int status = child_process(words).wait();
  if (exists(folder_ / "report.json")) {
    report_ = read("report.json");
    found.detail(request.name, report_);
  }
  if (status != request.expected_status) {
    throw std::runtime_error(fmt::format(
        "the run \"{}\" exited with {}, not {}: {}", request.name, status, request.expected_status,
        report_.contains("error") ? report_["error"].get<std::string>() : "see its output"));
  }
}

const json& pipeline_run::stage(const std::string& name) const {
  return report_.at("stages").at(name);
}

double pipeline_run::p99_ms(const std::string& stage_name) const {
  return stage(stage_name).at("latency_ms").at("p99");
}

json pipeline_run::read(const std::string& file) const { return read_json(folder_ / file); }

std::vector<json> pipeline_run::read_lines(const std::string& file) const {
  std::vector<json> rows;
  std::ifstream lines(folder_ / file);
  for (std::string line; std::getline(lines, line);) {
    rows.push_back(json::parse(line));
  }
  return rows;
}

json read_json(const std::filesystem::path& file) {
  std::ifstream content(file);
  if (!content) {
    throw std::runtime_error(file.string() + " was not written");
  }
  return json::parse(content);
}

}  // namespace spillway::gpu_check
