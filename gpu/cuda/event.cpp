#include "gpu/cuda/event.hpp"

#include <algorithm>
#include <thread>

#include "gpu/cuda/errors.hpp"

namespace spillway::gpu::cuda {

using namespace std::chrono_literals;

event::event() {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "create an event");
  handle_.reset(made);
}

void event::record(cudaStream_t stream) {
  check(cudaEventRecord(handle_.get(), stream), "queue work on the GPU");
  pending_ = true;
}

void event::wait(std::chrono::microseconds spin) {
  if (!pending_) {
    return;
  }
  const auto began = std::chrono::steady_clock::now();
  cudaError_t result = cudaSuccess;
  while ((result = cudaEventQuery(handle_.get())) == cudaErrorNotReady) {
    cudaGetLastError();  // A stage that checks its next launch must not find this.
    if (const auto waited = std::chrono::steady_clock::now() - began; waited >= spin) {
      // Oversleeps by a small part of the wait, however long that is.
      std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 64, 20us, 1ms));
    }
  }
  check(result, "finish the work on the GPU");
  pending_ = false;
}

}  // namespace spillway::gpu::cuda
