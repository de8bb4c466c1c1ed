#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "benchmarks/command_run.hpp"
#include "benchmarks/limits/limits.hpp"

// What the runtime itself costs: a task, a tensor, a start, and doing nothing.
namespace spillway::bench {
namespace {

const words two_nodes{"--nodes", "2"};

std::string tasks(int count) { return fmt::format("input.with.count={}", count); }

figures overhead(const settings& chosen) {
  const std::string title = "tasks a second";
  const double one = rate_of(report_of("overhead"), "fourth");
  const double two = rate_of(
      report_of("overhead", setting({tasks(chosen.effort(500'000, 200'000)), "first.nodes=[0]",
                                     "second.nodes=[1]", "third.nodes=[0]", "fourth.nodes=[1]"},
                                    two_nodes)),
      "fourth");
  const double bare = bare_actor_rate(chosen.effort(1'000'000, 300'000));
  figures found{bar(title, "Spillway", one), bar(title, "Spillway, nodes alternating", two),
                bar(title, "bare CAF actors", bare)};
  if (chosen.has_peers()) {
    peer_run ray(chosen, "ray", {"overhead"});
    found.insert(found.end(),
                 {bar(title, "Ray Compiled Graphs", ray["compiled"]),
                  bar(title, "Ray actors", ray["actors"]),
                  bar(title, "Dask", peer_run(chosen, "dask", {"overhead"})["rate"]),
                  {"one node over Compiled Graphs", one / ray["compiled"], 50},
                  {"nodes alternating over Compiled Graphs", two / ray["compiled"], 10}});
  }
  found.push_back({"one node over bare CAF actors", one / bare});
  return found;
}

figures latency(const settings& chosen) {
  const std::string time = "p50 in ms at 1,000 tasks a second";
  const std::string cost = "cores used";
  pipeline_run run(pipeline_file("overhead"),
                   setting({tasks(chosen.effort(4000, 2000)), "input.with.rate=1000"}));
  const double p50 = latency_ms(run.report(), "fourth", "p50");
  figures found{bar(time, "Spillway", p50),
                bar(cost, "Spillway", run.cpu_seconds() / run.seconds())};
  found.back().at_most = 0.2;
  if (chosen.has_peers()) {
    peer_run ray(chosen, "ray", {"latency"});
    found.insert(found.end(), {bar(time, "Ray Compiled Graphs", ray["p50_ms"]),
                               bar(cost, "Ray Compiled Graphs", ray["cores"]),
                               at_most("p50 over Compiled Graphs'", p50 / ray["p50_ms"], 0.5)});
  }
  return found;
}

figures tensors(const settings& chosen) {
  constexpr std::size_t bytes = std::size_t{16} << 20;
  constexpr double gigabytes = bytes / 1e9;
  const std::string title = "GB/s of 16 MiB tensors";
  const auto chain = [&](words keys, const words& flags = {}) {
    keys.push_back(fmt::format("input.with.bytes={}", bytes));
    return report_of("overhead", setting(keys, flags));
  };
  const double copy = memcpy_seconds(bytes);
  // One copy anywhere on the way would make this 1 or more.
  const auto journey_over_copy = [&](words keys) {
    keys.insert(keys.end(), {tasks(chosen.effort(100, 40)), "input.with.rate=50"});
    const json report = chain(keys);
    return (latency_ms(report, "fourth", "p50") - latency_ms(report, "input", "p50")) / 1000 / copy;
  };
  const double between =
      gigabytes * rate_of(chain({tasks(chosen.effort(1000, 300)), "first.nodes=[1]",
                                 "second.nodes=[1]", "third.nodes=[1]", "fourth.nodes=[1]"},
                                two_nodes),
                          "fourth");
  const double raw = gigabytes / raw_ucx_seconds(bytes);
  figures found{bar(title, "Spillway, between nodes", between), bar(title, "raw UCX", raw),
                bar(title, "memcpy", gigabytes / copy)};
  if (chosen.has_peers()) {
    peer_run ray(chosen, "ray", {"tensors"});
    found.insert(found.end(),
                 {bar(title, "Ray Compiled Graphs", gigabytes * ray["compiled"]),
                  bar(title, "Ray actors", gigabytes * ray["actors"]),
                  bar(title, "Dask", gigabytes * peer_run(chosen, "dask", {"tensors"})["rate"])});
  }
  found.insert(found.end(),
               {{"between nodes over raw UCX", between / raw, 0.7},
                at_most("time through four stages, over one memcpy", journey_over_copy({}), 0.5),
                at_most("the same with one in a worker process",
                        journey_over_copy({"second.isolation=process"}), 0.5)});
  return found;
}

figures start(const settings& chosen) {
  constexpr int count = 10;
  const std::string title = "seconds from start to exit";
  pipeline_run one(pipeline_file("overhead"), setting({tasks(count)}));
  one.finish();
  pipeline_run two(pipeline_file("overhead"), setting({tasks(count)}, two_nodes));
  figures found{bar(title, "Spillway", one.seconds()),
                bar(title, "Spillway, two nodes", two.seconds()),
                at_most("MiB of one node", one.peak_mebibytes(), 64),
                at_most("MiB of the larger of two", two.peak_mebibytes(), 64)};
  // Its whole life, which the time to its first task is within.
  pipeline_run eight(pipeline_file("overhead"), setting({tasks(count)}, {"--nodes", "8"}));
  found.push_back(at_most("seconds from start to exit of eight nodes", eight.seconds(), 2));
  if (chosen.has_peers()) {
    peer_run dask(chosen, "dask", {"start", std::to_string(count)});
    found.insert(found.end(),
                 {bar(title, "Dask", dask.seconds()),
                  {"MiB of Dask", dask.peak_mebibytes()},
                  at_most("one node's time over Dask's", one.seconds() / dask.seconds(), 0.2)});
  }
  return found;
}

figures idle(const settings& chosen) {
  const double gap = chosen.effort(10, 4);
  // Two tasks, this far apart. The difference leaves out what starting and ending cost.
  const auto with_gap = [](double seconds) {
    return setting({tasks(2), fmt::format("input.with.rate={}", 1 / seconds)}, two_nodes);
  };
  const double brief = pipeline_run(pipeline_file("overhead"), with_gap(0.01)).cpu_seconds();
  pipeline_run lasting(pipeline_file("overhead"), with_gap(gap));
  return {
      at_most("percent of a core that two idle nodes use",
              100 * (lasting.cpu_seconds() - brief) / gap, 1),
      at_most("ms that the next task takes", latency_ms(lasting.report(), "fourth", "p99"), 100)};
}

figures workers(const settings& /*chosen*/) {
  const json report = report_of("overhead", setting({tasks(30'000), "second.isolation=process"}));
  return {{"tasks a second with one of four empty stages in workers", rate_of(report, "fourth")}};
}

}  // namespace

void add_speed_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"overhead", overhead, true},
                         {"latency", latency, true},
                         {"tensors", tensors, true},
                         {"start", start, true},
                         {"idle", idle, true},
                         {"workers", workers}});
}

}  // namespace spillway::bench
