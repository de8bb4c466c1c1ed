#include "gpu/cuda/memory_pool.hpp"

#include <cstdint>
#include <limits>

#include "gpu/cuda/errors.hpp"

namespace spillway::gpu::cuda {

memory_pool::memory_pool(const card& on, const std::vector<int>& peers)
    : card_(on), outside_steps_(plain_stream(on.primary, on.sm_count, urgency::foreground)) {
  int supported = 0;
  check(cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, on.ordinal),
        "ask for memory pools");
  if (supported == 0) {
    return;
  }
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {.type = cudaMemLocationTypeDevice, .id = on.ordinal};
  cudaMemPool_t made = nullptr;
  check(cudaMemPoolCreate(&made, &properties), "create a memory pool");
  pool_.reset(made);

  std::uint64_t keep_everything = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(made, cudaMemPoolAttrReleaseThreshold, &keep_everything),
        "set up a memory pool");
  // Or, to reuse a buffer, the driver could make the foreground wait for the background.
  int no = 0;
  check(cudaMemPoolSetAttribute(made, cudaMemPoolReuseAllowInternalDependencies, &no),
        "set up a memory pool");
  for (const int peer : peers) {
    const cudaMemAccessDesc access{.location = {.type = cudaMemLocationTypeDevice, .id = peer},
                                   .flags = cudaMemAccessFlagsProtReadWrite};
    // If this is refused, copies to the peer go through the host.
    succeeded(cudaMemPoolSetAccess(made, &access, 1), "share a memory pool");
  }
}

cudaStream_t memory_pool::ordered_on(const cuda_stream* entered) const {
  return entered != nullptr ? entered->native() : outside_steps_.handle.get();
}

cudaError_t memory_pool::try_allocate(void*& data, std::size_t size, const cuda_stream* entered) {
  return pool_ ? cudaMallocFromPoolAsync(&data, size, pool_.get(), ordered_on(entered))
               : cudaMalloc(&data, size);
}

std::byte* memory_pool::allocate(std::size_t size, cuda_stream* entered) {
  const context_scope scope(card_.calls,
                            entered != nullptr ? entered->place().context : card_.primary);
  const auto finish_outside_steps = [&] {
    check(cudaStreamSynchronize(ordered_on(nullptr)), "allocate GPU memory");
  };
  void* data = nullptr;
  cudaError_t result = try_allocate(data, size, entered);
  if (result == cudaErrorMemoryAllocation && pool_) {
    // There may be room once the frees in flight are done and the pool's scraps are given back.
    cudaGetLastError();
    if (entered != nullptr) {
      entered->finish();
    }
    finish_outside_steps();
    check(cudaMemPoolTrimTo(pool_.get(), 0), "trim a memory pool");
    result = try_allocate(data, size, entered);
  }
  check_allocation(result);
  if (entered == nullptr) {
    finish_outside_steps();
  }
  return static_cast<std::byte*>(data);
}

void memory_pool::free(std::byte* data, const cuda_stream* entered) noexcept {
  const context_scope scope(card_.calls,
                            entered != nullptr ? entered->place().context : card_.primary);
  if (pool_) {
    cudaFreeAsync(data, ordered_on(entered));
  } else {
    cudaFree(data);  // This waits for the device.
  }
}

}  // namespace spillway::gpu::cuda
