#pragma once

#include <map>

#include "runtime/observation/latency_histogram.hpp"
#include "runtime/serving/served_model.hpp"

namespace spillway::control {

/// What one model's callers have seen.
class model_figures {
 public:
  /// `model` must outlive it.
  explicit model_figures(const served_model& model) : model_(model) {}

  void count(int status) { ++statuses_[status]; }
  void add_reply(duration latency) { replies_.record(latency); }
  void add_first_piece(duration latency) { first_pieces_.record(latency); }
  void add_gap(duration gap);
  /// Whether the last few dozen gaps have on average been too long for one more reply to join.
  [[nodiscard]] bool are_gaps_at_limit() const;

  [[nodiscard]] json describe() const;

 private:
  const served_model& model_;
  std::map<int, std::uint64_t> statuses_;
  latency_histogram replies_;
  latency_histogram first_pieces_;
  latency_histogram gaps_;
  duration recent_gap_{};
};

}  // namespace spillway::control
