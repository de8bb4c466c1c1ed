#pragma once

#include <chrono>
#include <string>
#include <variant>

#include "runtime/flow/flow_message.hpp"
#include "runtime/observation/node_progress.hpp"
#include "transport/collective_piece.hpp"

namespace spillway {

/// To the coordinator: this node is connected and its lanes exist.
struct node_ready {};

/// From the coordinator: every node is ready, and `origin` is the zero of run_time.
struct begin_run {
  std::chrono::system_clock::time_point origin;
};

/// To the coordinator, at intervals and on finishing. It is also the node's heartbeat.
struct node_update {
  node_progress progress;
  /// The answer to `end_run`.
  bool last = false;
};

/// To the coordinator: the run cannot complete.
struct node_failure {
  std::string cause;
};

/// From the coordinator: end the sources, and complete what they have emitted.
struct drain_run {};

/// From the coordinator: stop, and send a last update.
struct end_run {};

using control_message =
    std::variant<node_ready, begin_run, node_update, node_failure, drain_run, end_run>;
using peer_message = std::variant<flow_message, control_message, transport::collective_piece>;

}  // namespace spillway
