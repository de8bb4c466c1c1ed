#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdint>

// Each of these launches one kernel, or throws.
namespace spillway::gpu_check {

/// Where a block ran, and when, in nanoseconds of the GPU's clock.
struct block_record {
  std::uint64_t start;
  std::uint64_t end;
  unsigned sm;
};

/// How many blocks of `hold` leave no room for another on that many SMs.
int blocks_to_fill(int sm_count);
/// Each block stays for `time`. `records` is null, or has one for each.
void hold(cudaStream_t stream, int blocks, std::chrono::nanoseconds time,
          block_record* records = nullptr);

/// Writes a pattern that depends on `seed`. As bfloat16, its values are random and about 1.
void fill(cudaStream_t stream, void* words, std::size_t count, unsigned seed);
/// Adds the number of words that differ from that pattern to `wrong`.
void count_wrong(cudaStream_t stream, const void* words, std::size_t count, unsigned seed,
                 unsigned* wrong);

}  // namespace spillway::gpu_check
