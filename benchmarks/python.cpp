#include <unistd.h>

#include <cstdlib>

#include "benchmarks/gpu_check/sharing_load.hpp"
#include "benchmarks/serving_load.hpp"

// Stages that are written in Python.
namespace spillway::bench {
namespace {

figures python_overhead(const settings& chosen) {
  chosen_python();
  const std::string title = "tasks a second through Python stages";
  const double own = rate_of(report_of("python-overhead"), "fourth");
  figures found{bar(title, "Spillway", own)};
  if (chosen.has_peers()) {
    peer_run ray(chosen, "ray", {"overhead"});
    found.insert(found.end(), {bar(title, "Ray Compiled Graphs", ray["compiled"]),
                               bar(title, "Ray actors", ray["actors"]),
                               {"over Ray actors", own / ray["actors"], 20},
                               {"over Compiled Graphs", own / ray["compiled"], 2}});
  }
  found.push_back(
      {"seconds from start to exit with one task",
       pipeline_run(pipeline_file("python-overhead"), setting({"input.with.count=1"})).seconds()});
  // The difference leaves out what starting and ending cost.
  const auto cost_of_two_tasks = [](double seconds_apart) {
    const std::string rate = fmt::format("input.with.rate={}", 1 / seconds_apart);
    return pipeline_run(pipeline_file("python-overhead"), setting({"input.with.count=2", rate}))
        .cpu_seconds();
  };
  found.push_back(at_most("percent of a core when idle",
                          100 * (cost_of_two_tasks(21) - cost_of_two_tasks(1)) / 20, 1));
  return found;
}

figures python_arrays(const settings& chosen) {
  chosen_python();
  constexpr double gigabytes = (16 << 20) / 1e9;
  const std::string title = "GB/s of 16 MiB arrays through Python stages";
  const double own = rate_of(report_of("python-arrays"), "fourth");
  figures found{bar(title, "Spillway", gigabytes * own)};
  if (chosen.has_peers()) {
    peer_run ray(chosen, "ray", {"tensors"});
    found.insert(found.end(),
                 {bar(title, "Ray Compiled Graphs", gigabytes * ray["compiled"]),
                  bar(title, "Ray actors", gigabytes * ray["actors"]),
                  {"over Ray's best", own / std::max(ray["compiled"], ray["actors"]), 5}});
  }
  return found;
}

figures python_serving(const settings& /*chosen*/) {
  chosen_python();
  const serving_load load(gpu_check::bursty_arrivals(10), 10, "python-serving");
  const json cascade = load.run();
  const json alone = load.run_alone();
  return {
      {"training steps a second", steps_of(cascade)},
      {"steps over silo's", steps_of(cascade) / steps_of(load.run({}, {"--policy", "silo"})), 1.25},
      {"requests' p99 in ms", p99_of(cascade)},
      at_most("p99 over that of serving alone", p99_of(cascade) / p99_of(alone), 1.5)};
}

/// Root without its capabilities can do no more with the kernel's scheduler than anybody.
words unprivileged() {
  return geteuid() == 0 ? words{"setpriv", "--bounding-set=-all", "--inh-caps=-all"} : words{};
}

figures trainer_under(const words& prefix) {
  chosen_python();
  constexpr double first = 6;
  constexpr double seconds = 20;
  constexpr int requests = 500;
  std::string arrivals = "seconds\n0\n";  // A trace's clock begins with its first row.
  for (int request = 0; request < requests; ++request) {
    arrivals += fmt::format("{:.3f}\n", first + seconds * request / requests);
  }
  const test::scratch_folder folder;
  const std::string trace = "clients.with.trace=" + folder.write("arrivals.csv", arrivals).string();
  const auto run = [&](const words& keys) {
    return std::make_unique<pipeline_run>(pipeline_file("trainer"), setting(keys),
                                          std::vector{0, 1}, prefix);
  };
  const auto steps_in = [](pipeline_run& ended) {
    return number(test::read_json(ended.finish() / "steps.json"));
  };
  const json serving = run({trace, "job.with.count=0"})->report();
  const double training = steps_in(*run({"clients.with.count=0"}));
  const auto both = run({trace});
  const json& steps = serving.at("stages").at("infer").at("profile").at("steps");
  const double request_seconds = number(steps.at("seconds")) / number(steps.at("count"));
  const double left = 1 - request_seconds * requests / seconds;
  return {
      {"a request's ms", 1000 * request_seconds},
      {"p99 of serving alone, in ms", p99_of(serving)},
      at_most("p99 over that", p99_of(both->report()) / p99_of(serving), 1.25),
      {"training steps a second, alone", training},
      {"steps over those in the time between requests", steps_in(*both) / (training * left), 0.85}};
}

figures neighbours(const settings& /*chosen*/) {
  words busy = confined_to({0, 1});
  busy.insert(busy.end(), {"sh", "-c", "while :; do :; done"});
  const test::running_command one(busy);
  const test::running_command other(busy);
  figures found;
  for (const std::string isolation : {"none", "process"}) {
    const auto step_ms = [&](const char* policy) {
      const words flags = setting({"train.isolation=" + isolation}, {"--policy", policy});
      return latency_ms(
          pipeline_run(pipeline_file("neighbours"), flags, {0, 1}, unprivileged()).report(),
          "train", "p99");
    };
    found.push_back(at_most(fmt::format("a borrowed step's time {}, over shared's",
                                        isolation == "none" ? "in the node" : "in a worker"),
                            step_ms("cascade") / step_ms("shared"), 1.5));
  }
  return found;
}

}  // namespace

void add_python_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"python", python_overhead},
                         {"python-arrays", python_arrays},
                         {"python-serving", python_serving},
                         {"trainer", [](const settings&) { return trainer_under({}); }},
                         {"trainer-unprivileged",
                          [](const settings&) { return trainer_under(unprivileged()); }},
                         {"neighbours", neighbours}});
}

}  // namespace spillway::bench
