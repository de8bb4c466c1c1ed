#pragma once

#include <chrono>
#include <cstddef>

#include "benchmarks/gpu_check/cuda/kernels.hpp"
#include "cuda/cublas.hpp"

namespace spillway::gpu_check {

using steady = std::chrono::steady_clock;

inline double seconds_since(steady::time_point start) {
  return std::chrono::duration<double>(steady::now() - start).count();
}

/// A product of two random bfloat16 matrices, in device memory that the caller provides.
class square_product {
 public:
  /// The load of the `products` check, inside Spillway and outside.
  static constexpr unsigned usual_side = 4096;
  static constexpr int products_per_step = 50;
  static constexpr int warm_up_steps = 20;

  explicit square_product(unsigned side = usual_side) : side_(side) {}

  [[nodiscard]] std::size_t bytes() const { return 8 * elements() + workspace_bytes; }
  [[nodiscard]] double teraflops(double products, double seconds) const {
    return products * 2 * side_ * elements() / seconds / 1e12;
  }

  void prepare(void* memory, cudaStream_t stream) const { fill(stream, memory, elements(), 1); }

  void launch(void* memory, cudaStream_t stream, int sm_count) const {
    const auto* operands = static_cast<const upscale::bfloat16*>(memory);
    float* result = static_cast<float*>(memory) + elements();
    cublas_.multiply({.rows = side_,
                      .columns = side_,
                      .depth = side_,
                      .left = operands,
                      .transposes_left = true,
                      .right = operands + elements(),
                      .result = result},
                     {stream, sm_count, result + elements(), workspace_bytes});
  }

 private:
  /// What NVIDIA recommends for Hopper.
  static constexpr std::size_t workspace_bytes = 32 << 20;

  [[nodiscard]] std::size_t elements() const { return std::size_t{side_} * side_; }

  unsigned side_;
  upscale::cublas cublas_;
};

}  // namespace spillway::gpu_check
