#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <spillway/task.hpp>
#include <string>
#include <vector>

#include "tests/support/files.hpp"

namespace spillway::test {

struct command_result {
  /// The exit status, or minus the signal that killed it.
  int status = 0;
  std::string out;
  std::string err;
  /// Of the largest of its processes.
  std::size_t peak_resident_bytes = 0;
};

/// For `ASSERT_EQ(result.status, 0) << result`.
std::ostream& operator<<(std::ostream& stream, const command_result& result);

std::filesystem::path spillway_program();

/// A program that has been started in a process group of its own, and is killed with this object.
class running_command {
 public:
  /// `words` begin with the program. It works in `folder`, or else in a scratch folder.
  explicit running_command(std::vector<std::string> words,
                           const std::filesystem::path& folder = {});
  running_command(const running_command&) = delete;
  running_command& operator=(const running_command&) = delete;
  ~running_command();

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// What it has printed so far.
  [[nodiscard]] std::string out() const;
  [[nodiscard]] std::string err() const;
  /// Throws if it is still running after `limit`.
  command_result wait(std::chrono::seconds limit = std::chrono::seconds(200));

 private:
  scratch_folder output_;
  pid_t pid_ = 0;
};

/// Runs the `spillway` command to its end.
command_result run_spillway(std::vector<std::string> arguments,
                            const std::filesystem::path& folder = {});

/// Watches for something that another process does. False if it has not happened within `limit`.
bool eventually(const std::function<bool()>& condition,
                std::chrono::seconds limit = std::chrono::seconds(30));

json read_json(const std::filesystem::path& file);
std::vector<json> read_json_lines(const std::filesystem::path& file);

}  // namespace spillway::test
