#pragma once

#include "gpu/open_device.hpp"

namespace spillway::gpu {

std::shared_ptr<open_device> open_host(const device& described);

}  // namespace spillway::gpu
