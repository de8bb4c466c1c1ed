#pragma once

#include <filesystem>
#include <spillway/task.hpp>

namespace spillway::deploy {

/// The folder of one run, as docs/report.md describes it.
class run_folder {
 public:
  /// Claims `wanted`, or a new folder under ./runs if that is an empty path. Of two runs that try
  /// at once, one gets it. Throws pipeline_error if it is used or cannot be made.
  explicit run_folder(const std::filesystem::path& wanted);

  /// Absolute.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path log_file(int rank) const;
  [[nodiscard]] std::filesystem::path pid_file(int rank) const;

  /// Each of these files appears whole or not at all. They throw std::system_error.
  void write_pid(int rank, int pid) const;
  void write_report(const json& report) const;

 private:
  std::filesystem::path path_;
};

}  // namespace spillway::deploy
