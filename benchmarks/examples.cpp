#include <algorithm>

#include <nlohmann/json.hpp>

#include "benchmarks/benchmark.hpp"
#include "benchmarks/command_run.hpp"
#include "bicubic.hpp"
#include "tests/examples/movie_file.hpp"

// The examples as a user runs them, timed from the command's start to its exit.
namespace spillway::bench {
namespace {

using upscale::picture;

struct filming {
  filming(const std::string& file, const words& flags = {}) {
    pipeline_run run(test::source_dir() / "examples/frames" / file, flags);
    const auto folder = run.finish();
    seconds = run.seconds();
    report = run.report();
    movie = test::read_movie(folder / "movie.png");
  }

  double seconds;
  json report;
  std::vector<picture> movie;
};

figures frames(const settings& /*chosen*/) {
  const filming upscaled("pipeline.toml");
  const filming full("plain.toml");
  const filming half("plain.toml", {"--set", "stages.trace.with.half_size=true"});
  std::vector<double> gains;
  double mean_gain = 0;
  double bicubic_db = 0;
  double misplaced = 0;
  const std::size_t count = full.movie.size();
  for (std::size_t i = 0; i < count; ++i) {
    const picture& frame = upscaled.movie.at(i);
    const picture bicubic = doubled(half.movie.at(i));
    gains.push_back(test::gain_db(frame, bicubic, full.movie[i]));
    mean_gain += gains.back() / count;
    bicubic_db += 10 * std::log10(255 * 255 / mean_squared_error(bicubic, full.movie[i])) / count;
    const auto likest = std::ranges::min_element(
        full.movie, {}, [&](const picture& other) { return mean_squared_error(frame, other); });
    misplaced += &*likest == &full.movie[i] ? 0 : 1;
  }
  const json& written = upscaled.report["stages"]["movie"];
  return {{"speed over tracing at full size", full.seconds / upscaled.seconds, 2},
          {"seconds", upscaled.seconds},
          at_most("frames out of place", misplaced, 0),
          {"bicubic's PSNR in dB", bicubic_db},
          {"dB above bicubic: the mean", mean_gain},
          {"dB above bicubic: the first frame", gains.front()},
          {"dB above bicubic: the worst frame", std::ranges::min(gains), 0.01},
          {"a frame's p99 in ms", number(written["latency_ms"]["p99"])},
          {"frames past their deadline", number(written["late"])}};
}

figures rollouts(const settings& /*chosen*/) {
  double fewest_steps = std::numeric_limits<double>::infinity();
  double most_seconds = 0;
  double most_updates = 0;
  for (int seed = 1; seed <= 20; ++seed) {
    const int nodes = 1 + seed % 2;
    const test::scratch_folder folder;
    measured_command run({test::binary_dir() / "bin/rollouts", "--out", folder.path() / "run",
                          "--nodes", std::to_string(nodes), "--set",
                          "stages.learner.with.seed=" + std::to_string(seed)});
    most_seconds = std::max(most_seconds, run.seconds());
    const json result = test::read_json_lines(folder.path() / "run/result.jsonl").at(0);
    fewest_steps = std::min(fewest_steps, number(result["mean_steps"]));
    most_updates = std::max(most_updates, number(result["updates"]));
  }
  return {{"mean steps balanced, the worst of 20 seeds", fewest_steps, 475},
          at_most("seconds, the slowest", most_seconds, 60),
          {"updates, the most", most_updates}};
}

}  // namespace

void add_example_benchmarks(std::vector<benchmark>& all) {
  all.insert(all.end(), {{"frames", frames}, {"rollouts", rollouts}});
}

}  // namespace spillway::bench
