#include "runtime/memory/capacity.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace spillway {

std::size_t usable_bytes(const cluster_shape& cluster, int rank, device_id device) {
  const std::size_t memory =
      device == host_device_id ? cluster.host_memory_bytes : cluster.gpu(rank, device).memory_bytes;
  if (memory == 0) {
    return unlimited_bytes;
  }
  // A CUDA context and its libraries' kernels take most of a gibibyte, whatever the card's size.
  constexpr std::size_t fixed_costs = std::size_t{1} << 30;
  return memory - std::max(memory / 20, std::min(fixed_costs, memory / 4));
}

std::size_t capacity_bytes(const cluster_shape& cluster, int rank, device_id device) {
  const std::size_t usable = usable_bytes(cluster, rank, device);
  return cluster.memory_cap_bytes == 0 ? usable : std::min(usable, cluster.memory_cap_bytes);
}

std::string device_in_words(const cluster_shape& cluster, int rank, device_id device) {
  const std::string name = device == host_device_id
                               ? "the host"
                               : fmt::format("GPU {}", cluster.gpu(rank, device).ordinal);
  return cluster.cores.size() > 1 ? fmt::format("{} of node {}", name, rank) : name;
}

std::string size_in_words(std::size_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < units.size(); ++unit) {
    amount /= 1024;
  }
  return fmt::format("{:.4g}{}", amount, units[unit]);
}

}  // namespace spillway
