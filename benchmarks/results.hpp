#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "benchmarks/benchmark.hpp"

namespace spillway::bench {

/// One figure of a benchmark, over all repeats.
struct row {
  std::string benchmark;
  /// Its value is the median.
  figure measured;
  /// Ascending.
  std::vector<double> values;

  [[nodiscard]] bool is_within_bounds() const {
    return measured.value >= measured.at_least && measured.value <= measured.at_most;
  }
};

/// Each of `rounds` has the same figures, in the same order.
std::vector<row> summarize(const std::string& benchmark, const std::vector<figures>& rounds);

/// To three digits, with commas between thousands.
std::string in_digits(double value);
/// As a line of a Markdown table.
std::string table_line(const row& shown);

/// Writes results.json, results.md and a chart for each benchmark that has bars.
void write_results(const std::vector<row>& rows, const settings& chosen,
                   const std::filesystem::path& folder);

}  // namespace spillway::bench
