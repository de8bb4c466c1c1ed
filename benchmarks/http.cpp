#include <fmt/format.h>

#include <thread>

#include "benchmarks/benchmark.hpp"
#include "benchmarks/limits/side_process.hpp"
#include "benchmarks/listening_run.hpp"

// Serving over HTTP, and what watching and steering a run cost.
namespace spillway::bench {
namespace {

words wrk(const char* script, int connections, int seconds) {
  return {"wrk",
          "--threads=1",
          fmt::format("--connections={}", connections),
          fmt::format("--duration={}", seconds),
          "--script",
          test::source_dir() / "benchmarks/load" / script};
}

words aimed_at(const std::string& url, words line) {
  line.push_back(url);
  return line;
}

json figures_of(measured_command&& load) {
  const std::string& printed = load.result().out;
  return json::parse(printed.substr(printed.rfind('{')));
}

figures pass_through(const settings& chosen) {
  const std::string chart = "requests a second to a pass-through model";
  const words load = wrk("infer.lua", 32, chosen.effort(10, 2));
  listening_run run("http", {});
  run.await_ready();
  const json own =
      figures_of(measured_command(aimed_at(run.url() + "/v2/models/echo/infer", load)));
  run.drain();
  figures all{bar(chart, "Spillway", own.at("rate")),
              {"p99 in ms", own.at("p99_ms")},
              at_most("refused or unanswered",
                      number(own.at("refused")) + number(own.at("unanswered")), 0)};
  if (!chosen.has_peers()) {
    return all;
  }
  double best_rate = 0;
  double best_p99 = std::numeric_limits<double>::infinity();
  for (const char* replicas : {"1", "2"}) {
    words arguments = load;
    arguments.insert(arguments.begin(), replicas);
    peer_run peer(chosen, "ray_serve", arguments);
    best_rate = std::max(best_rate, peer["rate"]);
    best_p99 = std::min(best_p99, peer["p99_ms"]);
  }
  all.insert(all.end(),
             {bar(chart, "Ray Serve", best_rate),
              {"Ray Serve's p99 in ms", best_p99},
              {"requests a second over Ray Serve's", number(own.at("rate")) / best_rate, 10},
              at_most("p99 over Ray Serve's", number(own.at("p99_ms")) / best_p99, 1)});
  return all;
}

figures overload(const settings& chosen) {
  const int seconds = chosen.effort(60, 12);
  listening_run run("http", {});
  run.await_ready();
  const std::string url = run.url() + "/v2/models/slow/infer";
  const double capacity =
      figures_of(measured_command(aimed_at(url, wrk("infer.lua", 4, 3)))).at("rate");

  // With long random gaps on many connections, arrivals do not depend on the answers.
  words line = aimed_at(url, wrk("infer.lua", static_cast<int>(3.1 * capacity), seconds));
  line.insert(line.begin(), {"env", "MEAN_GAP_MS=1000"});
  measured_command load(line);
  std::this_thread::sleep_for(std::chrono::seconds(seconds / 6));
  const double early = run.resident_mebibytes();
  std::this_thread::sleep_for(std::chrono::seconds(seconds - seconds / 6 - 1));
  const double late = run.resident_mebibytes();
  const json seen = figures_of(std::move(load));
  const json model = run.drain().at("models").at("slow");
  json others = model.at("requests");
  // The load generator hangs up on what is under way when its time is over.
  for (const char* expected : {"200", "429", "503", "499"}) {
    others.erase(expected);
  }
  return {{"load over capacity", number(seen.at("offered")) / capacity, 2.95},
          {"answers over capacity", number(seen.at("rate")) / capacity},
          at_most("neither answered nor refused", number(seen.at("unanswered")) + others.size(), 0),
          at_most("p99 of the accepted over the deadline",
                  number(seen.at("p99_ms")) / number(model.at("deadline_ms")), 1),
          {"resident MiB of all processes, at the end", late},
          at_most("that over the same after a sixth of the time", late / early, 1.05)};
}

/// Drift cancels, as the order is A B B A.
figures watching(const settings& chosen) {
  const words flags =
      setting({fmt::format("input.with.count={}", chosen.effort(2'000'000, 500'000))});
  const auto plain = [&] { return number(report_of("overhead", flags).at("seconds")); };
  const auto watched = [&] {
    listening_run run("overhead", flags);
    const measured_command watcher(aimed_at(run.url(), wrk("watch.lua", 1, 200)));
    return number(run.await_end().at("seconds"));
  };
  double with = watched();
  const double without = plain() + plain();
  with += watched();
  words traced = flags;
  traced.emplace_back("--trace");
  return {at_most("time while watched and scraped, over without", with / without, 1.05),
          {"time with --trace, over without",
           2 * number(report_of("overhead", traced).at("seconds")) / without}};
}

figures idle_server(const settings& chosen) {
  const int seconds = chosen.effort(30, 5);
  listening_run run("http", {"--nodes", "2"});
  run.await_ready();
  const double before = run.cpu_seconds();
  std::this_thread::sleep_for(std::chrono::seconds(seconds));
  const double used = run.cpu_seconds() - before;
  const double request =
      std::stod(curl({"--output", "/dev/null", "--write-out", "%{time_total}", "--data",
                      R"({"inputs": []})", run.url() + "/v2/models/echo/infer"}));
  return {at_most("percent of a core, for two idle nodes and the server", 100 * used / seconds, 2),
          at_most("ms for the next request", 1000 * request, 100)};
}

figures steering(const settings& /*chosen*/) {
  listening_run run("http", {"--nodes", "2"});
  run.await_ready();
  const measured_command load(
      aimed_at(run.url() + "/v2/models/slow/infer", wrk("infer.lua", 2, 200)));
  const double to_share =
      measured_command({test::spillway_program(), "share", run.out(), "work", "0.5"}).seconds();
  const double to_drain = seconds_of([&] {
    measured_command({test::spillway_program(), "drain", run.out(), "1"}).result();
    if (!test::eventually([&] { return !exists(run.out() / "nodes/1.pid"); })) {
      throw std::runtime_error("the node did not leave");
    }
  });
  return {at_most("seconds to change a share", to_share, 1),
          at_most("seconds until a drained node has gone", to_drain, 1)};
}

}  // namespace

void add_http_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"http", pass_through},
                         {"overload", overload, false, false},
                         {"watching", watching},
                         {"idle-server", idle_server, false, false},
                         {"steering", steering}});
}

}  // namespace spillway::bench
