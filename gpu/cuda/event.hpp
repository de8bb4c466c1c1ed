#pragma once

#include <cuda_runtime_api.h>

#include <chrono>

#include "gpu/cuda/owned.hpp"

namespace spillway::gpu::cuda {

/// A point in a stream. It serves only streams of the context that was current when it was made.
class event {
 public:
  event();

  void record(cudaStream_t stream);
  /// Until the work before the last `record` is done, if there was one. It sleeps between polls
  /// once `spin` has passed.
  void wait(std::chrono::microseconds spin = {});

 private:
  owned<cudaEvent_t, cudaEventDestroy> handle_;
  bool pending_ = false;
};

}  // namespace spillway::gpu::cuda
