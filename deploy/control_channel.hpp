#pragma once

#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <spillway/task.hpp>
#include <string>
#include <vector>

#include "deploy/descriptor.hpp"

namespace spillway::deploy {

enum class control_kind {
  // From a node, in this order but for the last four.
  address,  ///< Its address.
  started,
  ended,     ///< Its part is over, and it will exit. Its `report` and `setback`, if any.
  progress,  ///< The report so far.
  notice,    ///< A line for the user.
  error,     ///< Why it cannot go on.
  alive,
  // From the launcher.
  addresses,  ///< Every node's, by rank.
  drain,
  lose,  ///< A rank and a cause.
};

struct control_note {
  control_kind kind;
  json body;
};

/// One end of the stream socket between the launcher and a node.
class control_channel {
 public:
  explicit control_channel(descriptor socket) : socket_(std::move(socket)) {}

  /// -1 once closed.
  [[nodiscard]] int socket() const { return socket_.get(); }
  void close() { socket_.close(); }

  /// From any thread. Does nothing if the other end has gone.
  void send(control_kind kind, const json& body = nullptr);
  /// False if the other end has fallen behind, so that `send` might wait.
  [[nodiscard]] bool has_room() const;

  /// The notes that had come by the time of the call. Never waits.
  std::vector<control_note> take_arrived();
  /// Waits for the next note. Nothing if the other end has gone.
  std::optional<control_note> receive();
  /// The other end has gone.
  [[nodiscard]] bool ended() const { return ended_; }

 private:
  void read_arrived();
  std::optional<control_note> take_buffered();

  descriptor socket_;
  std::mutex sending_;
  std::string unread_;
  bool ended_ = false;
};

}  // namespace spillway::deploy
