#pragma once

#include <chrono>
#include <deque>
#include <nlohmann/json.hpp>
#include <optional>

#include "deploy/invocation.hpp"
#include "deploy/node_process.hpp"
#include "deploy/stop_requests.hpp"
#include "runtime/cluster/silence_watch.hpp"

namespace spillway::deploy {

/// One set of node processes on this host, from their forks until all have gone.
class generation {
 public:
  struct outcome {
    json report;
    /// Set if new nodes might carry on.
    std::optional<setback> met;
    /// The ranks that the launcher saw die or freeze.
    std::vector<int> died;
  };

  generation(invocation& run, stop_requests& requests, launch_observer& observer);

  /// Call once.
  outcome live();

 private:
  using clock = std::chrono::steady_clock;
  static constexpr clock::time_point no_limit = clock::time_point::max();

  struct member : node_process {
    using node_process::node_process;
    /// In this generation. `rank()` is the one that it was launched as.
    int place = 0;
    std::optional<std::string> address;
    bool started = false;
    bool ended = false;
  };

  void fork_nodes();
  void wait_for_news();
  void obey_signals();
  void attend_to(member& node);
  void hear(member& node, control_note note);
  void introduce_nodes();
  void hear_end(member& node, json last_words);
  void find_frozen();
  void enforce_limits();

  /// `how` continues a sentence that begins with the node.
  [[nodiscard]] std::string blame(const member& node, const std::string& how) const;
  void lose(member& node, const std::string& cause);
  void stop(const std::string& cause);
  void kill_nodes();
  [[nodiscard]] bool has_failed_report() const { return report_.at("status") == "failed"; }
  outcome conclude();

  invocation& run_;
  stop_requests& requests_;
  launch_observer& observer_;
  std::deque<member> nodes_;
  silence_watch silence_;

  /// The latest.
  json report_;
  /// A cause that the launcher saw for itself, and no recovery can mend.
  std::optional<std::string> failure_;
  /// As rank 0 tells it.
  std::optional<setback> met_;
  std::vector<int> died_;
  std::vector<std::string> causes_of_death_;
  /// The nodes have each other's addresses.
  bool introduced_ = false;
  bool draining_ = false;

  clock::time_point start_by_;
  clock::time_point tick_at_ = clock::now();
  clock::time_point end_by_ = no_limit;
  clock::time_point kill_at_ = no_limit;
  clock::time_point explain_wait_at_ = no_limit;
};

}  // namespace spillway::deploy
