#include "benchmarks/gpu_check/runner.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "benchmarks/gpu_check/checks.hpp"
#include "benchmarks/gpu_check/child_process.hpp"
#include "benchmarks/gpu_check/layout.hpp"
#include "benchmarks/gpu_check/nvidia_call.hpp"

namespace spillway::gpu_check {
namespace {

namespace fs = std::filesystem;
using nlohmann::ordered_json;
using clock = std::chrono::steady_clock;

double seconds_since(clock::time_point start) {
  return std::chrono::duration<double>(clock::now() - start).count();
}

std::string tail_of(const fs::path& log, std::streamoff bytes) {
  std::ifstream file(log, std::ios::ate);
  file.seekg(std::max<std::streamoff>(0, file.tellg() - bytes));
  return {std::istreambuf_iterator<char>(file), {}};
}

ordered_json not_made(const char* verdict, const std::string& reason) {
  return {{"verdict", verdict}, {"notes", {reason}}};
}

ordered_json make_check(const check& chosen, bool quick, double limit_seconds) {
  const fs::path program =
      built_path(chosen.needs == check::cuda ? "bin/gpu-check-cuda" : "bin/gpu-check");
  if (!exists(program)) {
    return not_made("failed", "this build has no CUDA: install the toolkit, and build afresh");
  }
  std::string name = fs::temp_directory_path() / "gpu-check-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot create " + name);
  }
  const fs::path folder = name;
  const auto status = child_process({program, std::string(inside_flag), std::string(chosen.name),
                                     folder, quick ? "quick" : "full"},
                                    folder / "output")
                          .wait(std::chrono::duration<double>(limit_seconds));

  std::ifstream file(folder / findings::file_name);
  ordered_json result = file ? ordered_json::parse(file) : ordered_json::object();
  if (status != (result.contains("faults") ? 1 : 0) || !result.contains("verdict")) {
    result["faults"].push_back(status
                                   ? fmt::format("its process ended with status {}", *status)
                                   : fmt::format("it was stopped after {:.0f} s", limit_seconds));
    result["verdict"] = "failed";
  }
  result["output_tail"] = tail_of(folder / "output", result["verdict"] == "failed" ? 32'000 : 2000);
  std::error_code ignored;
  remove_all(folder, ignored);
  return result;
}

void print_row(const ordered_json& result) {
  std::vector<std::string> figures;
  const ordered_json measured = result.value("figures", ordered_json::object());
  for (const auto& [name, value] : measured.items()) {
    figures.push_back(value.is_number()   ? fmt::format("{} {:.4g}", name, value.get<double>())
                      : value.is_string() ? name + " " + value.get<std::string>()
                                          : name + " unknown");
  }
  std::vector<std::string> lines;
  if (!figures.empty()) {
    lines.push_back(fmt::to_string(fmt::join(figures, ", ")));
  }
  for (const char* kind : {"faults", "notes"}) {
    for (const ordered_json& text : result.value(kind, ordered_json::array())) {
      lines.push_back(text);
    }
  }
  fmt::print("{:18} {:8} {:5.1f} s  {}\n", result.at("name").get<std::string>(),
             result.at("verdict").get<std::string>(), result.at("seconds").get<double>(),
             fmt::join(lines, "\n    "));
  std::fflush(stdout);
}

void write(const ordered_json& results, const fs::path& path) {
  std::ofstream file(path);
  if (!(file << results.dump(2, ' ', false, ordered_json::error_handler_t::replace) << '\n'
             << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
}

bool is_wanted(const check& each, const check_plan& wanted) {
  const auto names = [&](const auto& list) { return std::ranges::count(list, each.name) > 0; };
  return &each == all_checks().data() ||
         ((wanted.only.empty() || names(wanted.only)) && !names(wanted.left_out));
}

}  // namespace

bool run_checks(const check_plan& wanted) {
  const auto began = clock::now();
  create_directories(wanted.out);
  const fs::path file = absolute(wanted.out / "gpu-check.json").lexically_normal();
  ordered_json results{{"format", 1},     {"complete", false}, {"quick", wanted.quick},
                       {"card", nullptr}, {"driver", nullptr}, {"seconds", 0},
                       {"passed", 0},     {"failed", 0},       {"skipped", 0}};
  write(results, file);
  // The driver and NCCL then say why a call failed.
  setenv("CUDA_LOG_FILE", "stderr", /*replace=*/0);
  setenv("NCCL_DEBUG", "WARN", /*replace=*/0);

  // Without persistence mode, the driver would otherwise start anew for every process.
  const child_process driver_keeper(
      [] { return nvidia_call("libcuda.so.1", "cuInit", 0U) ? pause() : 0; });

  bool has_gpu = true;
  for (const check& each : all_checks()) {
    if (!is_wanted(each, wanted)) {
      continue;
    }
    const auto start = clock::now();
    const double left = wanted.seconds - seconds_since(began);
    ordered_json result{{"name", each.name}, {"claim", each.claim}};
    if (each.needs != check::host && !has_gpu) {
      result.update(not_made("skipped", "no GPU"));
    } else if (left <= 0) {
      result.update(not_made("failed", "no time was left: name it, to make it alone"));
    } else {
      result.update(make_check(each, wanted.quick, std::min<double>(each.limit_seconds, left)));
    }
    result["seconds"] = seconds_since(start);
    const std::string verdict = result["verdict"];
    if (&each == all_checks().data()) {
      has_gpu = verdict != "skipped";
      for (const char* fact : {"card", "driver"}) {
        results[fact] = result.value("figures", ordered_json::object())[fact];
      }
    }
    print_row(result);
    results[verdict] = results[verdict].get<int>() + 1;
    results["seconds"] = seconds_since(began);
    results["checks"].push_back(std::move(result));
    write(results, file);
  }
  results["complete"] = true;
  write(results, file);
  fmt::print("\n{} passed, {} failed and {} skipped in {:.0f} s. The results are in {}\n",
             results["passed"].get<int>(), results["failed"].get<int>(),
             results["skipped"].get<int>(), seconds_since(began), file.string());
  return results["failed"] == 0;
}

}  // namespace spillway::gpu_check
