#include <cuda_runtime_api.h>

#include "cuda/trace_pixels.hpp"

namespace {

// As a grid constant, the scene is read where it lies, and not copied for each thread.
__global__ void trace_pixels(const __grid_constant__ frames::view seen, int first, int count,
                             std::uint8_t* rgb) {
  const int index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (index < count) {
    frames::trace_pixel(seen, first + index, rgb);
  }
}

}  // namespace

const char* frames_launch(const frames::view& seen, int first, int count, std::uint8_t* rgb,
                          void* stream) {
  constexpr int threads = 128;
  frames::view argument = seen;
  void* arguments[] = {&argument, &first, &count, &rgb};
  const cudaError_t result =
      cudaLaunchKernel(trace_pixels, (count + threads - 1) / threads, threads, arguments, 0,
                       static_cast<cudaStream_t>(stream));
  return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}
