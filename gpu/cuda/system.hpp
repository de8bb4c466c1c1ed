#pragma once

#include <cuda_runtime_api.h>

// All that the back end takes from the machine, other than CUDA's own calls.
namespace spillway::gpu::cuda {

/// With these threads a block, whole blocks fill an SM of any card so that no other fits.
inline constexpr int burn_block_threads = 1024;

/// Each block holds its place on an SM for `block_nanoseconds`, not counting time switched out.
cudaError_t launch_burn(cudaStream_t stream, unsigned blocks, unsigned block_nanoseconds);

/// Null if NVML is not installed, or lacks it.
void* nvml_symbol(const char* name);

/// Where the kernel lists the InfiniBand adapters.
const char* infiniband_folder();

}  // namespace spillway::gpu::cuda
