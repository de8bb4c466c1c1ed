#pragma once

#include <chrono>
#include <string>

#include "gpu/device.hpp"

namespace spillway::gpu {

/// The path of the CUDA module.
std::string backend_module();

/// Asks a helper process, afresh, and kills it at `limit`.
gpu_survey survey_in_helper(std::chrono::milliseconds limit);

/// Gives each stream a hardware queue of its own, unless the user has chosen how many there are.
/// The driver reads the setting when it starts.
void widen_hardware_queues();

}  // namespace spillway::gpu
