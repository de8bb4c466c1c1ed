#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <spillway/task.hpp>
#include <string_view>

namespace spillway {

/// What the runtime offers one instance of a stage. It lives as long as the instance, and is used
/// only from the instance's own calls: not from the body of a `parallel_for`.
class context {
 public:
  virtual ~context() = default;

  /// Sends a task on the stage's main output.
  virtual void emit(task output) = 0;
  /// Sends a task on one of the outputs that the stage's `traits` name.
  virtual void emit(std::string_view output_name, task output) = 0;

  /// The newest task of what this stage `follows`, unchanged throughout one input task. `leader` is
  /// spelt as in `follows`, and may be left out if there is only one. Not available in `start`.
  [[nodiscard]] virtual task latest(std::string_view leader = {}) const = 0;
  /// The version of `latest(leader)`. Versions count from 1.
  [[nodiscard]] virtual std::uint64_t version(std::string_view leader = {}) const = 0;

  /// How many cores this step may expect, its own included.
  [[nodiscard]] virtual int width() const = 0;
  /// Calls `body` for 0 to `count` - 1, on this core and on any others that the stage owns or can
  /// borrow meanwhile. Returns when all are done, or rethrows the first exception.
  virtual void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) = 0;

  /// The time since the run began.
  [[nodiscard]] virtual std::chrono::nanoseconds elapsed() const = 0;
  /// The rank of the node that runs this instance.
  [[nodiscard]] virtual int node() const = 0;
  /// Where `relative` lies in the run folder. The folders that lead to it are created.
  [[nodiscard]] virtual std::filesystem::path output_path(
      const std::filesystem::path& relative) const = 0;
  /// Shows a line to the user, with the stage's name, and keeps it in the node's log.
  virtual void log(std::string_view line) = 0;
};

}  // namespace spillway
