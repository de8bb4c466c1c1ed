#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace spillway::gpu_check {

/// The exit status of a child whose program could not be started, as in the shell.
inline constexpr int not_started = 127;

/// A fork in a process group of its own. It is killed with this object, and with its parent.
class child_process {
 public:
  /// What `body` returns is the exit status.
  explicit child_process(const std::function<int()>& body);
  /// `words` are NAME=VALUE settings, then a program and its arguments. It prints to `log`, or
  /// else where this process does.
  explicit child_process(const std::vector<std::string>& words,
                         const std::filesystem::path& log = {});
  child_process(const child_process&) = delete;
  child_process& operator=(const child_process&) = delete;
  ~child_process() { kill(); }

  /// The exit status, or 128 + the signal. Nothing if it still runs after `limit`.
  std::optional<int> wait(std::chrono::duration<double> limit);
  /// Without a limit of its own: that of the check applies.
  int wait() { return wait(std::chrono::hours(1)).value(); }
  void kill();

 private:
  pid_t pid_;
  std::optional<int> status_;
};

}  // namespace spillway::gpu_check
