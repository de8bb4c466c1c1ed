#include "benchmarks/gpu_check/cuda/card.hpp"

#include "benchmarks/gpu_check/first_gpu.hpp"

namespace spillway::gpu_check {

card::card()
    : device(gpu::open(first_gpu())),
      partitions(device->description().partitions.size()),
      sm_count(device->description().sm_count) {}

void card::require_partitions() const {
  if (partitions < 2) {
    throw skipped("this GPU is shared by " + device->description().sharing);
  }
}

std::shared_ptr<CUevent_st> make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | flags), "create an event");
  return {event, cudaEventDestroy};
}

std::shared_ptr<CUstream_st> make_plain_stream(int priority) {
  cudaStream_t stream = nullptr;
  must(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "create a stream");
  return {stream, cudaStreamDestroy};
}

unsigned wrong_words(cudaStream_t stream, const void* words, std::size_t count, unsigned seed) {
  // Nothing here may wait for other streams, or it would hide a missing order between them.
  void* counter = nullptr;
  must(cudaMallocAsync(&counter, sizeof(unsigned), stream), "allocate a counter");
  must(cudaMemsetAsync(counter, 0, sizeof(unsigned), stream), "clear a counter");
  count_wrong(stream, words, count, seed, static_cast<unsigned*>(counter));
  unsigned wrong = 0;
  must(cudaMemcpyAsync(&wrong, counter, sizeof wrong, cudaMemcpyDeviceToHost, stream),
       "read a counter");
  must(cudaFreeAsync(counter, stream), "free a counter");
  must(cudaStreamSynchronize(stream), "compare words");
  return wrong;
}

}  // namespace spillway::gpu_check
