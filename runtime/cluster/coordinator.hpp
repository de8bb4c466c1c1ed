#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/cluster/peer_message.hpp"
#include "runtime/observation/report.hpp"

namespace spillway {

/// How often nodes send updates, and the coordinator ticks.
inline constexpr duration update_interval = std::chrono::milliseconds(250);

/// Decides when a run begins and ends, and how it went. It decides nothing about tasks, and has no
/// clock, thread or I/O: each event returns what to tell every node, if anything.
class coordinator {
 public:
  using announcement = std::optional<control_message>;

  explicit coordinator(int nodes) : members_(nodes), progress_(nodes) {}

  announcement receive(int rank, control_message message,
                       std::chrono::system_clock::time_point now);
  announcement lose(int rank, const std::string& cause);
  announcement drain();
  announcement tick();

  [[nodiscard]] bool has_ended() const;
  [[nodiscard]] run_status status() const { return status_; }
  [[nodiscard]] const std::string& error() const { return error_; }
  [[nodiscard]] const std::vector<node_progress>& progress() const { return progress_; }

 private:
  struct member {
    bool ready = false;
    /// It has sent its last update, or is lost.
    bool gone = false;
    /// Counted in ticks rather than time, so that a pause of the whole host blames no one.
    int silent_ticks = 0;
    /// Updates in a row that showed it at rest, with no message in between.
    int updates_at_rest = 0;
  };

  announcement update(int rank, node_update news);
  announcement end(run_status status, std::string error = {});
  [[nodiscard]] std::optional<std::string> find_stall() const;

  std::vector<member> members_;
  std::vector<node_progress> progress_;
  run_status status_ = run_status::running;
  std::string error_;
  bool draining_ = false;
  int ticks_since_end_ = 0;
};

}  // namespace spillway
