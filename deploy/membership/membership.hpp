#pragma once

#include <map>
#include <set>

#include "deploy/invocation.hpp"
#include "deploy/membership/burst_command.hpp"
#include "deploy/membership/doorway.hpp"
#include "deploy/membership/overflow_watch.hpp"
#include "deploy/stop_requests.hpp"

namespace spillway::deploy {

/// The lead's agents, and the nodes that are to come or go before the next generation.
class membership {
 public:
  /// `founders` is how many nodes the run begins with. The references must outlive it.
  membership(const std::vector<network_interface>& interfaces,
             const std::filesystem::path& run_folder, const pipeline_source& source, int founders,
             launch_observer& observer);
  membership(const membership&) = delete;
  membership& operator=(const membership&) = delete;
  ~membership() { dismiss_all(dismissal::failed); }

  [[nodiscard]] const invitation& invite() const { return door_.invite(); }
  /// Adds agents to `nodes` until it has all the founders, or a signal has come. Throws run_error.
  void gather(roster& nodes, stop_requests& requests, duration patience);

  // While a generation lives.
  void watch(std::vector<pollfd>& descriptors) const { door_.watch(descriptors); }
  void attend(const invocation& run);
  void observe(const invocation& run, const json& report);
  void let_go(int rank) { leaving_.insert(rank); }
  [[nodiscard]] const std::set<int>& leaving() const { return leaving_; }
  [[nodiscard]] bool wants_change() const { return !joining_.empty() || !leaving_.empty(); }
  /// Null for a fork of the lead.
  [[nodiscard]] agent_link* agent_of(int rank) const;
  [[nodiscard]] bool is_founder(int rank) const { return rank < founders_; }
  /// Those that the agents have come through.
  [[nodiscard]] std::vector<std::string> interfaces_in_use() const;
  /// For a node's fork.
  void close_descriptors();

  /// Between generations. Throws run_error if those that stay cannot run the pipeline.
  void change(invocation& run);
  void dismiss_all(dismissal kind);

 private:
  /// False if it is turned away.
  bool give_rank(agent_link& link);
  void take_in(invocation& run, std::unique_ptr<agent_link> link);

  doorway door_;
  int founders_;
  int next_rank_;
  launch_observer& observer_;
  overflow_watch overflow_;
  /// Before the agents, so that they are dismissed before it ends their commands.
  burst_command burst_;
  /// By launch rank.
  std::map<int, std::unique_ptr<agent_link>> agents_;
  std::map<int, std::unique_ptr<agent_link>> joining_;
  std::set<int> leaving_;
};

}  // namespace spillway::deploy
