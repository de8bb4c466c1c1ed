#pragma once

#include <filesystem>

#include "deploy/descriptor.hpp"

namespace spillway::deploy {

/// Keeps other runs out of a run folder. The kernel lets go of it however the run ends.
class folder_lock {
 public:
  /// Waits briefly for what is left of a killed run to go. Throws pipeline_error if another run
  /// has the folder, whose `nodes` must exist.
  explicit folder_lock(const std::filesystem::path& folder);

  /// Whether the command or program of a run has the folder now.
  static bool is_held(const std::filesystem::path& folder);

  /// For a node's fork, which goes on keeping other runs out but is not the run's owner.
  void disown() { owner_.close(); }

 private:
  descriptor owner_;
  descriptor any_process_;
};

}  // namespace spillway::deploy
