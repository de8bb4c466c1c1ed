#include "cuda/launch.hpp"

namespace upscale {
namespace {

template <class Kernel>
__global__ void for_each_index(Kernel work, unsigned size) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < size) {
    work(index);
  }
}

template <class Kernel>
cudaError_t launch_one(Kernel work, cudaStream_t stream) {
  constexpr unsigned threads = 256;
  unsigned size = work.size();
  void* arguments[] = {&work, &size};
  // Unlike <<<>>> with cudaGetLastError, this cannot report another caller's old error.
  return cudaLaunchKernel(for_each_index<Kernel>, (size + threads - 1) / threads, threads,
                          arguments, 0, stream);
}

}  // namespace

cudaError_t launch(const kernel& work, cudaStream_t stream) {
  return std::visit([&](const auto& chosen) { return launch_one(chosen, stream); }, work);
}

}  // namespace upscale
