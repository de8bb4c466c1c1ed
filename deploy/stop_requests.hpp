#pragma once

#include <chrono>

#include "deploy/launch_observer.hpp"
#include "deploy/signal_watch.hpp"

namespace spillway::deploy {

/// What the user has asked by signals: the first drains the run, and a second stops it.
class stop_requests {
 public:
  explicit stop_requests(launch_observer& observer) : observer_(observer) {}

  /// Takes note of the signals that have come.
  void update();

  /// The first, or 0.
  [[nodiscard]] int signal() const { return signal_; }
  [[nodiscard]] bool wants_stop() const { return wants_stop_; }
  [[nodiscard]] signal_watch& watch() { return watch_; }

 private:
  launch_observer& observer_;
  signal_watch watch_;
  int signal_ = 0;
  std::chrono::steady_clock::time_point signalled_at_;
  bool wants_stop_ = false;
};

}  // namespace spillway::deploy
