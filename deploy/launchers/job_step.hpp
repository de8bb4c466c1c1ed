#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "deploy/launchers/launch_request.hpp"
#include "deploy/run_folder.hpp"
#include "deploy/stop_requests.hpp"

// What the launchers whose nodes share a file system have in common.
namespace spillway::deploy {

/// A run folder that a launcher has claimed for a lead on another host.
class claimed_folder {
 public:
  /// Sets `request.out`. Throws pipeline_error if the pipeline or the folder is refused.
  explicit claimed_folder(launch_request& request);

  /// The run's, by the report that it has written since, if it has.
  [[nodiscard]] int exit_status(const stop_requests& requests, int otherwise) const;
  /// For a run that is yet to begin there.
  void keep() { folder_.keep(); }

 private:
  [[nodiscard]] std::filesystem::file_time_type report_time() const;

  run_folder folder_;
  std::filesystem::file_time_type earlier_report_time_;
};

/// Runs srun or mpirun to its end, and returns the run's exit status.
int run_job_step(const command_words& words, const claimed_folder& folder,
                 launch_observer& observer);

struct member_place {
  int rank = 0;
  int nodes = 0;
};

/// From the environment that `via` gives each of its processes. `nodes` is 0 where that has none.
std::optional<member_place> place_under(const std::string& via);

}  // namespace spillway::deploy
