#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "benchmarks/command_run.hpp"

namespace spillway::bench {

/// Training beside requests that come at the given seconds.
class serving_load {
 public:
  serving_load(const std::vector<double>& arrivals, int seconds, std::string pipeline = "serving")
      : seconds_(seconds),
        pipeline_(std::move(pipeline)),
        trace_(folder_.write("arrivals.csv",
                             fmt::format("seconds\n{:.6f}\n", fmt::join(arrivals, "\n")))) {}

  [[nodiscard]] json run(words keys = {}, const words& flags = {}) const {
    keys.insert(keys.end(), {"clients.with.trace=" + trace_.string(),
                             fmt::format("clients.with.seconds={}", seconds_),
                             fmt::format("data.with.seconds={}", seconds_)});
    return report_of(pipeline_, setting(keys, flags));
  }
  [[nodiscard]] json run_alone() const { return run({"data.with.count=0"}); }
  [[nodiscard]] words for_peer() const { return {"serving", trace_, std::to_string(seconds_)}; }

 private:
  test::scratch_folder folder_;
  int seconds_;
  std::string pipeline_;
  std::filesystem::path trace_;
};

inline double steps_of(const json& report) { return rate_of(report, "train"); }
inline double p99_of(const json& report) { return latency_ms(report, "infer", "p99"); }

}  // namespace spillway::bench
