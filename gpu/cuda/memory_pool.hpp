#pragma once

#include "gpu/cuda/cuda_stream.hpp"

namespace spillway::gpu::cuda {

/// A device's memory. Its calls are safe from any thread. In each, `entered` is the stream of this
/// device that the thread has entered, or null.
class memory_pool {
 public:
  /// The primary context must be current. `peers` may read the memory directly.
  memory_pool(const card& on, const std::vector<int>& peers);

  std::byte* allocate(std::size_t size, cuda_stream* entered);
  void free(std::byte* data, const cuda_stream* entered) noexcept;

 private:
  cudaError_t try_allocate(void*& data, std::size_t size, const cuda_stream* entered);
  [[nodiscard]] cudaStream_t ordered_on(const cuda_stream* entered) const;

  const card& card_;
  /// Null where the device has no pools, as in a vGPU without unified memory.
  owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  /// Orders what is allocated and freed outside steps, and carries nothing else.
  confined_stream outside_steps_;
};

}  // namespace spillway::gpu::cuda
