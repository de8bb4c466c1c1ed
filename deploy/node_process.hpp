#pragma once

#include <poll.h>
#include <sys/types.h>

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "deploy/control_channel.hpp"
#include "deploy/launch_observer.hpp"
#include "deploy/run_folder.hpp"
#include "runtime/host/limits.hpp"

namespace spillway::deploy {

/// The launcher's hold on a forked node: its process group, output, log and pid file. Nothing of
/// the group outlives it.
class node_process {
 public:
  struct ending {
    /// It exited with status 0.
    bool clean = false;
    /// By SIGKILL, which is never its own doing.
    bool killed = false;
    /// Continues a sentence that begins with the node: "exited with status 3".
    std::string how;
  };

  /// Runs `body`, which must not return, in a fork. Signals are blocked until `prepare` has run
  /// there. `folder` must outlive this.
  node_process(int rank, const run_folder& folder, const std::function<void()>& prepare,
               const std::function<void(control_channel&)>& body);
  node_process(const node_process&) = delete;
  node_process& operator=(const node_process&) = delete;
  ~node_process();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] bool alive() const { return pid_ > 0; }
  control_channel& channel() { return *channel_; }

  /// Adds the descriptors that become readable when the node says or prints something.
  void watch(std::vector<pollfd>& descriptors) const;
  /// Logs the lines that it has printed, and hands them on. Never waits for more.
  void relay_output(launch_observer& observer);
  /// If the process has just ended, says how, and ends what it left running.
  std::optional<ending> reap();
  /// Has the whole group end, without waiting.
  void send_kill() const;
  /// Ends the whole group, and waits for the node.
  void kill();
  /// For a later node's fork, which must not keep this one's descriptors open.
  void close_descriptors();

 private:
  struct output {
    output_stream stream;
    descriptor pipe;
    /// The start of a line.
    std::string unfinished;
  };

  int rank_;
  const run_folder& folder_;
  pid_t pid_ = 0;
  std::uint64_t oom_kills_before_ = count_oom_kills();
  descriptor log_;
  std::optional<control_channel> channel_;
  std::array<output, 2> outputs_{{{output_stream::out}, {output_stream::error}}};
};

}  // namespace spillway::deploy
