#pragma once

#include "gpu/device.hpp"

namespace spillway::gpu::cuda {

/// Fills in each device's links: to the others, to the host and to the network.
void add_links(std::vector<device>& gpus);

}  // namespace spillway::gpu::cuda
