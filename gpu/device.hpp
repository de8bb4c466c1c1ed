#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace spillway::gpu {

enum class device_kind { cpu, gpu };

/// Something that steps run on. The host's cores are one device.
struct device {
  device_kind kind = device_kind::cpu;
  std::string name;
  /// The smallest parts that can be owned: on the host, the cores by their numbers in the OS.
  std::vector<int> partitions;
  std::size_t memory_bytes = 0;
};

/// The part of the host that this process may use. Cores that share no hardware come first.
device host_device();

}  // namespace spillway::gpu
