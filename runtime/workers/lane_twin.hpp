#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <span>
#include <utility>

#include "runtime/data/time.hpp"

namespace spillway::workers {

/// A thread of a worker process.
struct remote_thread {
  pid_t process = 0;
  pid_t thread = 0;
};

/// The thread in a worker that takes a step in a lane's place, while the lane's own thread sleeps.
/// Whatever is done to the one is done to the other.
class lane_twin {
 public:
  /// Of the stint that the lane has.
  struct terms {
    /// Its partitions, as `open_device::stream_on` takes them.
    std::size_t first = 0;
    std::size_t count = 1;
    bool background = false;
  };

  /// That of the lane whose stint the calling thread runs, if any.
  static lane_twin*& current();

  // For the thread that runs the stint.
  /// Gives `twin` the calling thread's cores and scheduling policy.
  void engage(remote_thread twin);
  void dismiss(duration cpu_time_used);
  /// What twins have used since the last call.
  duration take_cpu_time() { return std::exchange(used_, {}); }
  terms stint;
  /// How long the stint has had to give way so far.
  std::function<duration()> time_parked;

  // For any thread. They do nothing while no twin is engaged.
  void move_to(std::span<const int> cores) const;
  void promote() const;
  /// Of its whole process, since one thread's cannot be read from outside.
  [[nodiscard]] duration process_cpu_time() const;
  [[nodiscard]] bool is_runnable() const;

 private:
  std::atomic<pid_t> process_ = 0;
  std::atomic<pid_t> thread_ = 0;
  duration used_{};
};

}  // namespace spillway::workers
