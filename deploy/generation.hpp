#pragma once

#include <chrono>
#include <deque>
#include <nlohmann/json.hpp>
#include <optional>

#include "deploy/http/server_process.hpp"
#include "deploy/invocation.hpp"
#include "deploy/membership/membership.hpp"
#include "deploy/node_handle.hpp"
#include "deploy/stop_requests.hpp"
#include "runtime/cluster/silence_watch.hpp"

namespace spillway::deploy {

/// One set of node processes, from their start until all have gone.
class generation {
 public:
  struct outcome {
    json report;
    /// Set if new nodes might carry on.
    std::optional<setback> met;
    /// The ranks that the launcher saw die or freeze.
    std::vector<int> died;
    /// By rank, if it ended without a setback.
    std::vector<node_progress> figures = {};
  };

  struct surroundings {
    stop_requests& requests;
    membership& members;
    launch_observer& observer;
    bool wants_tags = false;
    /// Either may be null.
    server_process* server = nullptr;
    step_trace* trace = nullptr;
  };

  generation(invocation& run, const surroundings& around);

  /// Call once.
  outcome live();

 private:
  using clock = std::chrono::steady_clock;
  static constexpr clock::time_point no_limit = clock::time_point::max();

  struct member {
    /// In this generation, and as it was launched.
    int place = 0;
    int rank = 0;
    std::unique_ptr<node_handle> process;
    std::optional<std::string> address;
    bool started = false;
    bool ended = false;

    [[nodiscard]] bool alive() const { return process && process->alive(); }
  };

  void start_nodes();
  void wait_for_news();
  void drain_if_asked();
  void attend_to(member& node);
  void attend_to_server();
  void hear_progress(json report);
  void tell_all(control_kind kind, const json& body);
  void hear(member& node, control_note note);
  void introduce_nodes();
  void hear_end(member& node, json last_words);
  void find_frozen();
  void enforce_limits();

  /// `how` continues a sentence that begins with the node.
  [[nodiscard]] std::string blame(const member& node, const std::string& how) const;
  void lose(member& node, const std::string& cause);
  /// The run goes on without one that has joined it, and fails for any other.
  void give_up_on(member& node, const std::string& cause);
  void stop(const std::string& cause);
  void kill_nodes();
  [[nodiscard]] bool has_failed_report() const { return report_.at("status") == "failed"; }
  outcome conclude();

  invocation& run_;
  stop_requests& requests_;
  membership& members_;
  launch_observer& observer_;
  bool wants_tags_;
  server_process* server_;
  step_trace* trace_;
  std::deque<member> nodes_;
  silence_watch silence_;

  /// The latest.
  json report_;
  /// A cause that the launcher saw for itself, and no recovery can mend.
  std::optional<std::string> failure_;
  /// As rank 0 tells it.
  std::optional<setback> met_;
  std::vector<node_progress> figures_;
  std::vector<int> died_;
  std::vector<std::string> causes_of_death_;
  /// The nodes have each other's addresses.
  bool introduced_ = false;
  bool draining_ = false;

  clock::time_point start_by_ = no_limit;
  clock::time_point tick_at_ = clock::now();
  clock::time_point end_by_ = no_limit;
  clock::time_point kill_at_ = no_limit;
  clock::time_point explain_wait_at_ = no_limit;
};

}  // namespace spillway::deploy
