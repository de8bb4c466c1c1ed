#pragma once

#include "gpu/device.hpp"

namespace spillway::gpu::cuda {

/// How many devices CUDA shows this process. Throws device_error, with the reason, if none.
int count_devices();

/// Starts each of them, to learn how it really divides. Throws device_error if there are none.
gpu_survey survey();

}  // namespace spillway::gpu::cuda
