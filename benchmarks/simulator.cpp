// How fast the simulator is, and how close it comes to live runs.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "benchmarks/command_run.hpp"

namespace spillway::bench {
namespace {

class simulated_run : public measured_command {
 public:
  explicit simulated_run(words arguments) : measured_command(line_for(std::move(arguments))) {}

  json report() { return json::parse(result().out); }
  double steps_per_second() { return number(report()["simulation"]["steps"]) / seconds(); }

 private:
  static words line_for(words arguments) {
    arguments.insert(arguments.begin(), {test::spillway_program(), "sim"});
    arguments.emplace_back("--json");
    return arguments;
  }
};

std::filesystem::path shared_file(const std::string& name) {
  std::filesystem::path file = test::shared_path(name);
  if (!exists(file)) {
    throw skipped("it needs " + file.string());
  }
  return file;
}

/// `kind` is for the figures' names.
figures speed_with(const std::string& kind, words line) {
  line.insert(line.end(), {"--cores", "2"});
  const double alone = simulated_run(line).steps_per_second();
  line.insert(line.end(), {"--nodes", "1000"});
  simulated_run large(line);
  return {{kind + " a second on one node", alone, 1e6},
          {kind + " a second on 1,000 nodes", large.steps_per_second(), 250e3},
          at_most("MiB for those", large.peak_mebibytes(), 2048)};
}

// Long steps take a scheduling decision each, and keep every node busy. Empty ones share their
// decisions, as they do live, and are not worth moving to another node.
figures simulator_speed(const settings& /*chosen*/) {
  figures found = speed_with("long steps", {pipeline_file("simulated")});
  std::ranges::move(speed_with("empty steps", {pipeline_file("overhead")}),
                    std::back_inserter(found));
  return found;
}

figures packing(const settings& /*chosen*/) {
  figures found;
  for (const std::string policy : {"fgd", "least-stranded"}) {
    simulated_run packed({"pack", "--policy", policy, "--seed", "42", "--cluster",
                          shared_file("data/alibaba-gpu-v2023/openb_node_list_gpu_node.csv"),
                          "--jobs",
                          shared_file("data/alibaba-gpu-v2023/openb_pod_list_default.csv")});
    found.push_back(at_most("seconds for one seed of " + policy, packed.seconds(), 2));
  }
  return found;
}

/// Runs the file live and simulated under each built-in policy. `counted` is the stage whose
/// throughput is compared, and `timed` the one whose p99 is.
figures beside_live_runs(const std::filesystem::path& file, const std::string& counted,
                         const std::string& timed, bool is_profiled = false) {
  figures found;
  for (const std::string policy : {"cascade", "silo", "shared"}) {
    pipeline_run run(file, {"--policy", policy});
    const json live = run.report();
    words line{file, "--policy", policy};
    if (is_profiled) {
      line.insert(line.end(), {"--profile", run.finish()});
    }
    const json simulated = simulated_run(line).report();
    found.push_back({policy + ": simulated throughput over live",
                     rate_of(simulated, counted) / rate_of(live, counted), 0.95, 1.05});
    found.push_back({policy + ": simulated p99 over live",
                     latency_ms(simulated, timed, "p99") / latency_ms(live, timed, "p99"), 0.8,
                     1.2});
  }
  return found;
}

}  // namespace

void add_simulator_benchmarks(std::vector<benchmark>& all) {
  const auto sharing = [](const settings&) {
    return beside_live_runs(shared_file("pipelines/sharing.toml"), "train", "infer");
  };
  const auto uneven = [](const settings&) {
    return beside_live_runs(shared_file("pipelines/uneven.toml"), "render", "render");
  };
  all.insert(all.end(), {{"sim-speed", simulator_speed},
                         {"packing", packing},
                         {"sim-sharing", sharing},
                         {"sim-uneven", uneven}});
#ifdef SPILLWAY_HAS_EXAMPLES
  const auto demo = [](const settings&) {
    return beside_live_runs(test::source_dir() / "examples/upscale/pipeline.toml", "train",
                            "render", true);
  };
  all.push_back({"sim-demo", demo});
#endif
}

}  // namespace spillway::bench
