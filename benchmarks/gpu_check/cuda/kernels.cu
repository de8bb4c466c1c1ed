#include "benchmarks/gpu_check/cuda/kernels.hpp"
#include "cuda/cublas.hpp"

namespace spillway::gpu_check {
namespace {

constexpr int threads = 512;

__device__ std::uint64_t now() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void hold_kernel(std::uint64_t time, block_record* records) {
  if (threadIdx.x == 0) {
    block_record own{now(), 0, 0};
    do {
      own.end = now();
    } while (own.end - own.start < time);
    if (records != nullptr) {
      asm volatile("mov.u32 %0, %%smid;" : "=r"(own.sm));
      records[blockIdx.x] = own;
    }
  }
  __syncthreads();  // The other threads keep their room until then.
}

__device__ std::size_t own_index() { return std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__device__ unsigned pattern(std::size_t index, unsigned seed) {
  unsigned mixed = (static_cast<unsigned>(index) + seed * 0x632BE5ABU) * 0x9E3779B1U;
  mixed = (mixed ^ mixed >> 15U) * 0x85EBCA6BU;
  // Each half has a random sign and fraction, and one of two exponents.
  return ((mixed ^ mixed >> 13U) & 0x80FF80FFU) | 0x3F003F00U;
}

__global__ void fill_kernel(unsigned* words, std::size_t count, unsigned seed) {
  if (own_index() < count) {
    words[own_index()] = pattern(own_index(), seed);
  }
}

__global__ void count_kernel(const unsigned* words, std::size_t count, unsigned seed,
                             unsigned* wrong) {
  if (own_index() < count && words[own_index()] != pattern(own_index(), seed)) {
    atomicAdd(wrong, 1U);
  }
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), cudaStream_t stream, unsigned blocks,
            std::type_identity_t<Parameters>... values) {
  void* arguments[] = {&values...};
  upscale::check(cudaLaunchKernel(kernel, blocks, threads, arguments, 0, stream),
                 "launch a kernel");
}

unsigned blocks_for(std::size_t count) { return (count + threads - 1) / threads; }

}  // namespace

int blocks_to_fill(int sm_count) {
  static const int each = [] {
    int sm_threads = 0;
    upscale::check(cudaDeviceGetAttribute(&sm_threads, cudaDevAttrMaxThreadsPerMultiProcessor, 0),
                   "read the GPU's attributes");
    return sm_threads / threads;
  }();
  return sm_count * each;
}

void hold(cudaStream_t stream, int blocks, std::chrono::nanoseconds time, block_record* records) {
  launch(hold_kernel, stream, blocks, time.count(), records);
}

void fill(cudaStream_t stream, void* words, std::size_t count, unsigned seed) {
  launch(fill_kernel, stream, blocks_for(count), static_cast<unsigned*>(words), count, seed);
}

void count_wrong(cudaStream_t stream, const void* words, std::size_t count, unsigned seed,
                 unsigned* wrong) {
  launch(count_kernel, stream, blocks_for(count), static_cast<const unsigned*>(words), count, seed,
         wrong);
}

}  // namespace spillway::gpu_check
