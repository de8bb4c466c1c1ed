#pragma once

#include <poll.h>

#include <chrono>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <spillway/task.hpp>
#include <string>
#include <vector>

#include "transport/descriptor.hpp"
#include "transport/tls_session.hpp"

namespace spillway::control {

enum class control_kind {
  /// The protocol's version. It comes first, and never changes, so that two versions
  /// can tell each other theirs.
  hello,

  // From a node. The first five have their generation's `run_id`, and then the rest.
  address,  ///< Its address.
  unfit,    ///< In place of that: why the generation needs a new process.
  started,
  progress,  ///< The report so far.
  ended,     ///< The generation's `report` and `end`.
  notice,    ///< A line for the user.
  error,     ///< Why it cannot go on.
  alive,
  leave,  ///< It, or its agent, has had SIGTERM.
  // To a node.
  state,      ///< Part of what its next generation starts from.
  start,      ///< The rest of that.
  addresses,  ///< Every node's, by rank.
  drain,
  hand_over,
  lose,  ///< A rank and a cause.
  exit,  ///< Whether the run has failed.

  // From an agent, which also passes on its node's notes.
  offer,    ///< Who it is.
  fetch,    ///< The digests of the files that it lacks.
  ready,    ///< It has loaded the pipeline. What its host has.
  begun,    ///< What follows is from the node of the last `launch`.
  printed,  ///< Lines of output.
  logged,   ///< More of a log that the lead cannot see.
  exited,   ///< How its node ended.
  // To an agent.
  welcome,  ///< The pipeline's kit.
  files,    ///< Those that were asked for.
  launch,   ///< The next `state` and `start` are for a new process.
  kill,
  dismiss,  ///< A `dismissal`, and why if anything is wrong.

  // Between a launcher and a lead that it started by ssh, beside some of the above.
  invitation,
  interrupt,  ///< A signal's number.
  file,       ///< Part of a file of the run folder. True before the first, false after the last.
  concluded,  ///< The last report.

  // For steering and watching.
  shares,   ///< To a node: its placement, with other shares.
  steps,    ///< From a node: its step_records since the last, and how many it has lost.
  callers,  ///< From the HTTP server, and on to the nodes: requests, each with its `caller_state`.
  paused,   ///< From the HTTP server, after a `drain`: the nodes owe it no answer.
  relink,   ///< To the HTTP server: the links have ended. Whether the requests may be to blame.
  figures,  ///< To the HTTP server, and back with its models' figures.
};

struct control_note {
  control_kind kind;
  json body;
};

/// One end of a stream between two of a run's processes. A damaged note ends it.
class control_channel {
 public:
  using clock = std::chrono::steady_clock;

  explicit control_channel(descriptor socket) : in_(std::move(socket)) {}
  /// Over two pipes. SIGPIPE must be ignored.
  control_channel(descriptor in, descriptor out);

  void watch(std::vector<pollfd>& descriptors) const;
  void close();

  /// Passes over what comes before `mark`, such as a login's greeting.
  void skip_to(std::string mark) { awaited_mark_ = std::move(mark); }
  /// Before the first note. None is then read or sent until the other end has shown the token.
  void secure(transport::tls_session::role part, std::string_view token);

  /// From any thread. Does nothing if the other end has gone.
  void send(control_kind kind, const json& body = nullptr);
  /// False if the other end has fallen behind, so that `send` might wait.
  [[nodiscard]] bool has_room() const;

  /// Neither of these waits.
  std::optional<control_note> take_next();
  std::vector<control_note> take_arrived();
  /// Nothing if the other end has gone, or the time has come.
  std::optional<control_note> receive(clock::time_point until = clock::time_point::max());
  /// The other end has gone.
  [[nodiscard]] bool ended() const { return ended_; }

 private:
  using note_length = std::uint32_t;

  [[nodiscard]] int out() const { return out_.get() >= 0 ? out_.get() : in_.get(); }
  void write_out(std::string bytes);
  void read_arrived();
  void decrypt(std::string_view bytes);
  std::optional<control_note> take_buffered();
  std::optional<control_note> give_up();

  descriptor in_;
  descriptor out_;
  std::mutex sending_;
  /// Never held while waiting, so that a slow send stops no reading.
  std::mutex tls_mutex_;
  std::optional<transport::tls_session> tls_;
  std::string awaited_mark_;
  std::string unread_;
  bool ended_ = false;
};

/// Sleeps until one is readable, a signal comes or the time has come.
void wait_for_any(std::vector<pollfd>& descriptors, control_channel::clock::time_point until);

}  // namespace spillway::control
