#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "benchmarks/benchmark.hpp"
#include "benchmarks/command_run.hpp"
#include "benchmarks/raw_ucx.hpp"

// Whole pipelines through the command, on the first two cores.
namespace spillway::bench {
namespace {
namespace fs = std::filesystem;

std::vector<figure> overhead() {
  const json report = report_of("overhead");
  return {{"tasks a second through four empty stages",
           number(report["stages"]["fourth"]["completed"]) / number(report["seconds"]), 100'000}};
}

std::vector<figure> lending() {
  const double silo = number(report_of("lending", {"--policy", "silo"})["seconds"]);
  return {{"cascade's speed over silo's", silo / number(report_of("lending")["seconds"]), 2},
          {"the same on two nodes of one core",
           silo / number(report_of("lending", {"--nodes", "2"})["seconds"])}};
}

/// Poisson arrivals, 250 a second for the first 0.4 s of each of ten seconds.
std::string bursts() {
  std::mt19937_64 random(1);
  std::exponential_distribution gap(250.0);
  std::string lines = "seconds\n";
  for (int second = 0; second < 10; ++second) {
    double time = gap(random);
    while (time < 0.4) {
      lines += fmt::format("{:.6f}\n", second + time);
      time += gap(random);
    }
  }
  return lines;
}

std::vector<figure> serving() {
  const test::scratch_folder folder;
  const std::string trace =
      "stages.clients.with.trace=" + folder.write("bursts.csv", bursts()).string();
  const json cascade = report_of("serving", {"--set", trace});
  const json silo = report_of("serving", {"--set", trace, "--policy", "silo"});
  const json alone = report_of("serving", {"--set", trace, "--set", "stages.data.with.count=0"});
  const auto steps = [](const json& report) {
    return number(report["stages"]["train"]["completed"]);
  };
  const auto p99 = [](const json& report) {
    return number(report["stages"]["infer"]["latency_ms"]["p99"]);
  };
  return {{"cascade's training steps over silo's", steps(cascade) / steps(silo), 1.25},
          {.what = "cascade's p99 over silo's", .value = p99(cascade) / p99(silo), .at_most = 1},
          {"cascade's p99 over that of serving alone", p99(cascade) / p99(alone)},
          {"cascade's p99 in ms", p99(cascade)},
          {"cascade's utilization", number(cascade["utilization"])}};
}

std::vector<figure> isolation() {
  const auto isolating = [](const words& stages, words flags) {
    for (const std::string& stage : stages) {
      flags.insert(flags.end(), {"--set", fmt::format("stages.{}.isolation=process", stage)});
    }
    return flags;
  };
  const json empty =
      report_of("overhead", isolating({"second"}, {"--set", "stages.input.with.count=30000"}));
  const test::scratch_folder folder;
  const words trace{"--set",
                    "stages.clients.with.trace=" + folder.write("bursts.csv", bursts()).string()};
  const json inside = report_of("serving", trace)["stages"];
  const json apart = report_of("serving", isolating({"train", "infer"}, trace))["stages"];
  return {{"tasks a second with one empty stage in workers",
           number(empty["stages"]["fourth"]["completed"]) / number(empty["seconds"])},
          {"training steps in workers over those in the node",
           number(apart["train"]["completed"]) / number(inside["train"]["completed"]), 0.9},
          {"the requests' p99 likewise", number(apart["infer"]["latency_ms"]["p99"]) /
                                             number(inside["infer"]["latency_ms"]["p99"])}};
}

std::vector<figure> spilling() {
  const json report = report_of("spilling", {"--nodes", "2"});
  const double first = number(report["nodes"][0]["completed"]);
  const double second = number(report["nodes"][1]["completed"]);
  return {{"the lesser node's part of the steps", std::min(first, second) / (first + second), 0.3},
          {"utilization", number(report["utilization"])}};
}

std::vector<figure> rebalancing() {
  const json report = report_of("rebalancing");
  const double rate =
      number(report["stages"]["slow"]["completed"]) / (number(report["seconds"]) - 2);
  return {{"speed after the 2 s start, over the ideal", rate / 20, 0.8}};
}

std::vector<figure> idling() {
  const auto cpu_seconds = [] {
    rusage usage{};
    getrusage(RUSAGE_CHILDREN, &usage);
    return static_cast<double>(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           1e-6 * static_cast<double>(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec);
  };
  // Two tasks, this far apart. The difference leaves out what starting and ending cost.
  const auto run = [&](double gap) {
    const double before = cpu_seconds();
    const json report =
        report_of("spilling", {"--nodes", "2", "--set", "stages.input.with.count=2", "--set",
                               fmt::format("stages.input.with.rate={}", 1 / gap)});
    return std::pair(cpu_seconds() - before,
                     number(report["stages"]["compute"]["latency_ms"]["p99"]));
  };
  const double brief = run(0.01).first;
  const auto [lasting, latency_ms] = run(10);
  return {{.what = "percent of a core that two idle nodes use",
           .value = 10 * (lasting - brief),
           .at_most = 2},
          {.what = "ms added to a task after 10 s idle", .value = latency_ms - 4, .at_most = 100}};
}

std::vector<figure> widening() {
  const fs::path file = test::source_dir() / "examples/upscale/train-alone.toml";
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
std::vector<figure> all_reduce() {
  constexpr std::size_t bytes = std::size_t{64} << 20;
  const auto speed = [](std::vector<double> seconds) {
    std::ranges::sort(seconds);
    return bytes / seconds.at(seconds.size() / 2) / 1e9;
  };
  const double raw = speed(time_raw_ucx(bytes, 40));
  pipeline_run run(test::source_dir() / "benchmarks/pipelines/all-reduce.toml",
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

void add_pipeline_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"overhead", overhead},
                         {"lending", lending},
                         {"serving", serving},
                         {"isolation", isolation},
                         {"spilling", spilling},
                         {"rebalance", rebalancing},
                         {"idle", idling},
                         {"all-reduce", all_reduce},
                         {"widening", widening}});
}

}  // namespace spillway::bench
