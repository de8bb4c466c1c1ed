#pragma once

#include <deque>
#include <string>
#include <vector>

#include "runtime/observation/step_record.hpp"

namespace spillway {

/// The latest steps of a run, for Perfetto.
class step_trace {
 public:
  static constexpr std::size_t most_records = 200'000;

  /// Its clock goes back to the last commit, so it gets tracks of its own.
  void begin_generation() { ++generation_; }
  /// `rank` is a launch rank.
  void add(int rank, const step_record& steps);
  /// Counts records that a node had no room for.
  void add_lost(std::uint64_t records) { left_out_ += records; }

  /// In the Trace Event Format. `stages` are their names.
  [[nodiscard]] std::string text(const std::vector<std::string>& stages) const;

 private:
  struct entry {
    step_record steps;
    int rank;
    int generation;
  };

  std::deque<entry> entries_;
  int generation_ = 0;
  std::uint64_t left_out_ = 0;
};

}  // namespace spillway
