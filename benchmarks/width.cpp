#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "benchmarks/command_run.hpp"
#include "benchmarks/limits/limits.hpp"

// One stateful stage on several cores: by a wider step, and by replicas.
namespace spillway::bench {
namespace {

figures widening(const settings& /*chosen*/) {
  const auto file = test::source_dir() / "examples/upscale/train-alone.toml";
  const auto speed = [](pipeline_run& run) {
    const json totals = test::read_json_lines(run.finish() / "training.jsonl").at(0);
    return number(totals["samples"]) / number(totals["seconds"]);
  };
  pipeline_run left(file, {}, {0});
  pipeline_run right(file, {}, {1});
  const double apart = speed(left) + speed(right);
  pipeline_run widened(file, {});
  return {{"train on two cores, over two one-core runs", speed(widened) / apart, 0.7}};
}

// Between two replicas, each sends and receives the tensor's size, so that size over the time is
// both the algorithm's bandwidth and the bus's.
figures all_reduce(const settings& /*chosen*/) {
  constexpr std::size_t bytes = std::size_t{64} << 20;
  const auto speed = [](std::vector<double> seconds) {
    std::ranges::sort(seconds);
    return bytes / seconds.at(seconds.size() / 2) / 1e9;
  };
  const double raw = bytes / raw_ucx_seconds(bytes) / 1e9;
  pipeline_run run(pipeline_file("all-reduce"),
                   {"--nodes", "2", "--set", fmt::format("stages.add.with.bytes={}", bytes)});
  std::vector<double> seconds;
  for (const json& line : test::read_json_lines(run.finish() / "times.jsonl")) {
    seconds.push_back(number(line["seconds"]));
  }
  return {{"all-reduce of 64 MiB on two nodes, in GB/s", speed(seconds)},
          {"raw UCX one way, in GB/s", raw},
          {"the one over the other", speed(seconds) / raw, 0.5}};
}

}  // namespace

void add_width_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"widening", widening}, {"all-reduce", all_reduce}});
}

}  // namespace spillway::bench
