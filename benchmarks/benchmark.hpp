#pragma once

#include <functional>
#include <limits>
#include <string>
#include <vector>

namespace spillway::bench {

/// One measurement, and the range that it should lie in.
struct figure {
  std::string what;
  double value = 0;
  double at_least = -std::numeric_limits<double>::infinity();
  double at_most = std::numeric_limits<double>::infinity();
};

struct benchmark {
  std::string name;
  /// Runs everything that it compares once, so that repeats interleave them. Throws on failure.
  std::function<std::vector<figure>()> measure;
};

// Each file of benchmarks has one of these, and main.cpp calls them all.
void add_example_benchmarks(std::vector<benchmark>& all);
void add_actor_benchmarks(std::vector<benchmark>& all);
void add_pipeline_benchmarks(std::vector<benchmark>& all);
void add_recovery_benchmarks(std::vector<benchmark>& all);

}  // namespace spillway::bench
