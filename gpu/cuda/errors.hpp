#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace spillway::gpu::cuda {

/// These throw device_error: "cannot ACTION: ...".
void check(cudaError_t result, std::string_view action);
void check(CUresult result, std::string_view action);

/// For a call that may be refused: false if it was. Still throws a sticky error.
bool succeeded(cudaError_t result, std::string_view action);
/// Like `check`, but throws std::bad_alloc for want of memory.
void check_allocation(cudaError_t result);

}  // namespace spillway::gpu::cuda
