#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "benchmarks/benchmark.hpp"

namespace spillway::bench {
namespace {

constexpr int repeats = 3;

/// Prints the median and range of each figure. False if a median is out of bounds.
bool run(const benchmark& chosen) {
  std::vector<std::vector<figure>> rounds(repeats);
  std::ranges::generate(rounds, chosen.measure);
  bool met = true;
  for (std::size_t number = 0; number < rounds.front().size(); ++number) {
    std::vector<double> values(repeats);
    std::ranges::transform(rounds, values.begin(),
                           [&](auto& round) { return round[number].value; });
    std::ranges::sort(values);
    const figure& kind = rounds.front()[number];
    const double median = values[repeats / 2];
    const bool within = median >= kind.at_least && median <= kind.at_most;
    std::string bound;
    if (std::isfinite(kind.at_least)) {
      bound = fmt::format("at least {:g}", kind.at_least);
    } else if (std::isfinite(kind.at_most)) {
      bound = fmt::format("at most {:g}", kind.at_most);
    }
    fmt::print("{:<10} {:<46} {:>9.4g}  ({:.4g} to {:.4g})  {}{}\n", chosen.name, kind.what, median,
               values.front(), values.back(), bound, within ? "" : ": MISSED");
    met = met && within;
  }
  std::fflush(stdout);
  return met;
}

int run_all(const std::vector<std::string>& names) {
  std::vector<benchmark> all;
  add_pipeline_benchmarks(all);
  add_recovery_benchmarks(all);
#ifdef SPILLWAY_HAS_EXAMPLES
  add_example_benchmarks(all);
#endif
  add_actor_benchmarks(all);

  std::vector<std::string> known(all.size());
  std::ranges::transform(all, known.begin(), &benchmark::name);
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0) {
      fmt::print(stderr, "there is no benchmark \"{}\", only: {}\n", name, fmt::join(known, " "));
      return 2;
    }
  }
  bool met = true;
  for (const benchmark& each : all) {
    if (names.empty() || std::ranges::count(names, each.name) > 0) {
      met = run(each) && met;
    }
  }
  return met ? 0 : 1;
}

}  // namespace
}  // namespace spillway::bench

int main(int argc, char** argv) {
  try {
    return spillway::bench::run_all({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "a benchmark failed: {}\n", error.what());
    return 1;
  }
}
