#include "gpu/host/cgroup_limits.hpp"

#include <sys/stat.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

namespace spillway::gpu {
namespace {

namespace fs = std::filesystem;

bool lists(const std::string& names, const std::string& name) {
  return (',' + names + ',').find(',' + name + ',') != std::string::npos;
}

/// `controller` is empty for version 2.
std::optional<fs::path> own_group(const fs::path& root, const std::string& controller) {
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, group; std::getline(groups, number, ':') &&
                                               std::getline(groups, controllers, ':') &&
                                               std::getline(groups, group);) {
    if (lists(controllers, controller)) {
      return group;
    }
  }
  return std::nullopt;
}

/// From the top of what is mounted down to the process's own. A container's mount begins below the
/// hierarchy's root.
std::vector<fs::path> group_folders(const fs::path& root, const std::string& controller) {
  const std::optional<fs::path> group = own_group(root, controller);
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; group && std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string top;
    std::string mount_point;
    std::string type;
    std::string options;
    fields >> skipped >> skipped >> skipped >> top >> mount_point;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (controller.empty() ? type == "cgroup2" : type == "cgroup" && lists(options, controller)) {
      std::vector<fs::path> folders{root / fs::path(mount_point).relative_path()};
      for (const fs::path& step : group->lexically_relative(top)) {
        if (step == "..") {
          break;
        }
        folders.push_back(folders.back() / step);
      }
      return folders;
    }
  }
  return {};
}

/// Nothing for "max", -1 or a missing file, which all mean no limit.
std::optional<double> limit_in(const fs::path& file, int position = 0) {
  std::ifstream figures(file);
  double figure = 0;
  while (position-- >= 0) {
    figures >> figure;
  }
  return figures && figure > 0 ? std::optional(figure) : std::nullopt;
}

void lower_cores(cgroup_limits& limits, const fs::path& folder, std::optional<double> quota,
                 std::optional<double> period) {
  if (quota && period && (!limits.cores || *quota / *period < *limits.cores)) {
    limits.cores = *quota / *period;
    // Paths are alike in every container.
    struct stat identity{};
    stat(folder.c_str(), &identity);
    limits.sharers = std::to_string(identity.st_ino);
  }
}

void lower_memory(cgroup_limits& limits, std::optional<double> bytes) {
  // Version 1 spells "no limit" as nearly 2^63.
  if (bytes && *bytes < 0x1p62) {
    const auto whole = static_cast<std::size_t>(*bytes);
    limits.memory_bytes = std::min(whole, limits.memory_bytes.value_or(whole));
  }
}

}  // namespace

cgroup_limits read_cgroup_limits(const fs::path& root) {
  cgroup_limits limits;
  for (const fs::path& folder : group_folders(root, "")) {
    lower_cores(limits, folder, limit_in(folder / "cpu.max"), limit_in(folder / "cpu.max", 1));
    lower_memory(limits, limit_in(folder / "memory.max"));
    lower_memory(limits, limit_in(folder / "memory.high"));
  }
  for (const fs::path& folder : group_folders(root, "cpu")) {
    lower_cores(limits, folder, limit_in(folder / "cpu.cfs_quota_us"),
                limit_in(folder / "cpu.cfs_period_us"));
  }
  for (const fs::path& folder : group_folders(root, "memory")) {
    lower_memory(limits, limit_in(folder / "memory.limit_in_bytes"));
  }
  return limits;
}

cgroup_limits own_cgroup_limits() {
  // For tests, and no part of the interface.
  const char* const made_up = std::getenv("SPILLWAY_INTERNAL_SYSTEM_ROOT");
  return read_cgroup_limits(made_up != nullptr ? made_up : "/");
}

}  // namespace spillway::gpu
