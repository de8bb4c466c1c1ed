#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

namespace spillway::gpu {

/// The tightest limits that this process's control groups, or those above them, set.
struct cgroup_limits {
  /// Processor time, in cores.
  std::optional<double> cores;
  std::optional<std::size_t> memory_bytes;
  /// Equal among the processes of a host that share `cores`. Empty if that is unset.
  std::string sharers;
};

/// Reads versions 1 and 2. `root` stands for "/".
cgroup_limits read_cgroup_limits(const std::filesystem::path& root);
cgroup_limits own_cgroup_limits();

}  // namespace spillway::gpu
