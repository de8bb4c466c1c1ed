#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "benchmarks/gpu_check/cuda/kernels.hpp"
#include "benchmarks/gpu_check/findings.hpp"
#include "cuda/cublas.hpp"
#include "gpu/open_device.hpp"

namespace spillway::gpu_check {

using gpu::urgency;

inline void must(cudaError_t result, const char* action) { upscale::check(result, action); }

/// The GPU under test, opened by Spillway's own back end.
struct card {
  card();

  /// Throws `skipped` unless it has several partitions.
  void require_partitions() const;
  [[nodiscard]] gpu::stream& part(std::size_t first, std::size_t count = 1,
                                  urgency priority = urgency::foreground) const {
    return device->stream_on(first, count, priority);
  }
  [[nodiscard]] gpu::stream& whole(urgency priority = urgency::foreground) const {
    return part(0, partitions, priority);
  }

  std::shared_ptr<gpu::open_device> device;
  std::size_t partitions;
  int sm_count;
};

/// Keeps a stream entered, as a step does.
class entered {
 public:
  explicit entered(gpu::stream& stream) : stream_(stream) { stream_.enter(); }
  entered(const entered&) = delete;
  entered& operator=(const entered&) = delete;
  ~entered() { stream_.leave(); }

  operator cudaStream_t() const { return static_cast<cudaStream_t>(stream_.handle()); }
  gpu::stream* operator->() const { return &stream_; }

 private:
  gpu::stream& stream_;
};

/// Zeroed host memory that kernels can write.
template <class T>
std::shared_ptr<T[]> pinned(std::size_t count) {
  void* memory = nullptr;
  must(cudaHostAlloc(&memory, count * sizeof(T), cudaHostAllocPortable | cudaHostAllocMapped),
       "pin host memory");
  std::fill_n(static_cast<T*>(memory), count, T{});
  return {static_cast<T*>(memory), cudaFreeHost};
}

/// These belong to the current context.
std::shared_ptr<CUevent_st> make_event(unsigned flags = 0);
std::shared_ptr<CUstream_st> make_plain_stream(int priority = 0);

/// How many of `count` words on the GPU differ from what `fill` writes. It waits for the stream.
unsigned wrong_words(cudaStream_t stream, const void* words, std::size_t count, unsigned seed);

}  // namespace spillway::gpu_check
