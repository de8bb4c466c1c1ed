#include <fmt/format.h>
#include <fmt/os.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "benchmarks/benchmark.hpp"
#include "benchmarks/command_run.hpp"

// Keys, order, waiting and live input.
namespace spillway::bench {
namespace {
namespace fs = std::filesystem;

void require(bool holds, const char* what) {
  if (!holds) {
    throw std::runtime_error(what);
  }
}

/// Line by line, since a child's peak memory counts from that of this process.
void for_each_line(const fs::path& file, const std::function<void(const json&)>& visit) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    visit(json::parse(line));
  }
}

struct keyed_cost {
  double seconds;
  double mebibytes;
};

keyed_cost add_up_rows(std::size_t rows) {
  constexpr std::size_t keys = 100'000;
  const test::scratch_folder folder;
  const fs::path file = folder.path() / "payments.csv";
  std::vector<std::int64_t> totals(keys);
  std::mt19937_64 random(1);
  fmt::ostream table = fmt::output_file(file.string());
  table.print("user,amount\n");
  for (std::size_t row = 0; row < rows; ++row) {
    const std::size_t user = random() % keys;
    const auto amount = static_cast<std::int64_t>(1 + random() % 1000);
    totals[user] += amount;
    table.print("u{},{}\n", user, amount);
  }
  table.close();

  pipeline_run run(pipeline_file("keys"),
                   {"--nodes", "2", "--set", "stages.payments.with.path=" + file.string()});
  std::vector<std::int64_t> found(keys);
  for_each_line(run.finish() / "totals.jsonl", [&](const json& line) {
    std::int64_t& total = found.at(std::stoul(line["user"].get<std::string>().substr(1)));
    require(std::exchange(total, line["total"]) == 0, "a key has two totals");
  });
  require(found == totals, "the totals differ from a plain loop's");
  return {number(run.report()["seconds"]), run.peak_mebibytes()};
}

figures keys(const settings& /*chosen*/) {
  const keyed_cost few = add_up_rows(1'000'000);
  const keyed_cost many = add_up_rows(10'000'000);
  return {{"seconds for a million rows over 100,000 keys", few.seconds},
          {"MiB of the larger node", few.mebibytes},
          at_most("time of ten million, over that", many.seconds / few.seconds, 11),
          at_most("memory of ten million, over that", many.mebibytes / few.mebibytes, 1.1)};
}

figures order(const settings& /*chosen*/) {
  const json unordered = report_of("order", {"--nodes", "2"});
  pipeline_run run(pipeline_file("order"),
                   {"--nodes", "2", "--set", "stages.results.ordered=true"});
  std::size_t lines = 0;
  for_each_line(run.finish() / "results.jsonl", [&](const json& line) {
    require(line["index"] == lines++, "a line is out of order");
  });
  require(unordered["stages"]["results"]["completed"] == lines, "lines are missing");
  return {{"ordered speed over unordered, on two nodes",
           number(unordered["seconds"]) / number(run.report()["seconds"]), 0.9}};
}

figures waiting(const settings& /*chosen*/) {
  const json report = report_of("waiting");
  require(report["stages"]["ask"]["completed"] == 1000, "not every task was answered");
  const double seconds = number(report["seconds"]);
  return {at_most("seconds for 1,000 waits of 100 ms, 200 at once", seconds, 1),
          {"the busy stage's part of the machine",
           number(report["stages"]["busy"]["busy_seconds"]) / (2 * seconds), 0.9}};
}

figures live(const settings& /*chosen*/) {
  struct outcome {
    double mebibytes;
    double p99;
    double dropped;
  };
  const auto run_for = [](int seconds) {
    pipeline_run run(pipeline_file("live"),
                     {"--set", fmt::format("stages.camera.with.seconds={}", seconds)});
    const json detect = run.report()["stages"]["detect"];
    const double sent = 1500.0 * seconds;
    require(number(detect["completed"]) + number(detect["dropped"]) == sent,
            "completed and dropped do not add up to what was sent");
    return outcome{run.peak_mebibytes(), number(detect["latency_ms"]["p99"]),
                   number(detect["dropped"]) / sent};
  };
  const outcome brief = run_for(2);
  const outcome lasting = run_for(10);
  return {{"part dropped, at three times the rate", lasting.dropped},
          {"p99 in ms over 10 s", lasting.p99},
          at_most("the same over that of 2 s", lasting.p99 / brief.p99, 1.5),
          at_most("memory in 10 s over that in 2 s", lasting.mebibytes / brief.mebibytes, 1.1)};
}

}  // namespace

void add_actor_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"keys", keys}, {"order", order}, {"waiting", waiting}, {"live", live}});
}

}  // namespace spillway::bench
