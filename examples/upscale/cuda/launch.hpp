#pragma once

#include <cuda_runtime_api.h>

#include "kernels.hpp"

namespace upscale {

cudaError_t launch(const kernel& work, cudaStream_t stream);

}  // namespace upscale
