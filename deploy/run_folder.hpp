#pragma once

#include <filesystem>
#include <optional>
#include <spillway/task.hpp>

#include "deploy/folder_lock.hpp"

namespace spillway::deploy {

/// The folder of one run, as docs/report.md describes it.
class run_folder {
 public:
  /// Claims `wanted`, or a new folder under ./runs if that is an empty path. Of two runs that try
  /// at once, one gets it. Throws pipeline_error if it cannot be made or another run has it, or if
  /// it is used and there is no run in it to `resume`.
  run_folder(const std::filesystem::path& wanted, bool resume);

  static std::filesystem::path report_file(const std::filesystem::path& folder);
  /// The report so far, of a run that is live or was killed.
  static std::filesystem::path status_file(const std::filesystem::path& folder);

  /// Absolute.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path log_file(int rank) const;
  [[nodiscard]] std::filesystem::path pid_file(int rank) const;

  /// Each of these files appears whole or not at all. They throw std::system_error.
  void write_pid(int rank, int pid) const;
  void write_report(const json& report) const;
  /// A full disk is left for those to report whose files matter.
  void try_to_write_status(const json& report) const;
  /// Removes its report and pid files.
  void forget_last_invocation() const;

  /// For a node's fork.
  void disown() { lock_->disown(); }
  /// Lets another run have the folder.
  void release() { lock_.reset(); }

 private:
  std::filesystem::path path_;
  std::optional<folder_lock> lock_;
};

}  // namespace spillway::deploy
