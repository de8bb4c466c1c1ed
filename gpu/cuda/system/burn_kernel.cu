#include "gpu/cuda/system.hpp"

namespace spillway::gpu::cuda {
namespace {

__device__ unsigned long long nanoseconds_now() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void __launch_bounds__(burn_block_threads) burn(unsigned nanoseconds) {
  // The timer ticks at least once a microsecond, so a longer gap is another process's time slice.
  constexpr unsigned long long longest_tick = 2048;
  if (threadIdx.x == 0) {
    unsigned long long last = nanoseconds_now();
    for (unsigned long long spent = 0; spent < nanoseconds;) {
      const unsigned long long now = nanoseconds_now();
      spent += min(now - last, longest_tick);
      last = now;
    }
  }
  __syncthreads();  // The other warps keep their places until then.
}

}  // namespace

cudaError_t launch_burn(cudaStream_t stream, unsigned blocks, unsigned block_nanoseconds) {
  void* arguments[] = {&block_nanoseconds};
  return cudaLaunchKernel(reinterpret_cast<const void*>(burn), dim3(blocks),
                          dim3(burn_block_threads), arguments, 0, stream);
}

}  // namespace spillway::gpu::cuda
