#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>

namespace spillway::deploy {

/// Bounds how often the same nodes are started again. Each call is one restart, and returns why it
/// is one too many, if it is.
class restart_budget {
 public:
  using clock = std::chrono::steady_clock;

  /// Tasks are to blame, and their `retries` normally end the matter. `committed` grows whenever
  /// their part of the pipeline commits new work.
  std::optional<std::string> spend_on_tasks(std::uint64_t committed);
  /// No task is to blame.
  std::optional<std::string> spend_unexplained(clock::time_point now);

 private:
  std::uint64_t committed_ = 0;
  int since_commit_ = 0;
  std::deque<clock::time_point> unexplained_;
};

}  // namespace spillway::deploy
