#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "benchmarks/command_run.hpp"
#include "gpu/device.hpp"

// The figures of gpu-check, which repeats its measurements and holds them to bounds by itself.
namespace spillway::bench {
namespace {

figures gpu_check(const settings& /*chosen*/) {
  if (gpu::find_gpus().gpus.empty()) {
    throw skipped("there is no GPU");
  }
  const test::scratch_folder folder;
  test::running_command({test::binary_dir() / "bin/gpu-check", "--out", folder.path()})
      .wait(std::chrono::minutes(10));
  const json results = test::read_json(folder.path() / "gpu-check.json");
  figures found;
  for (const json& check : results.at("checks")) {
    const json measured = check.value("figures", json::object());
    for (const auto& [name, value] : measured.items()) {
      if (value.is_number()) {
        found.push_back({check.at("name").get<std::string>() + ": " + name, value});
      }
    }
  }
  found.push_back(at_most("checks that failed on " + results.at("card").dump(),
                          number(results.at("failed")), 0));
  return found;
}

}  // namespace

void add_gpu_benchmarks(std::vector<benchmark>& all) {
  all.push_back({.name = "gpu", .measure = gpu_check, .is_repeated = false});
}

}  // namespace spillway::bench
