#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <memory>

#include "matrix_device.hpp"

namespace upscale {

/// Throws std::runtime_error unless `result` is success.
void check(cudaError_t result, const char* action);

/// Where a product runs.
struct product_place {
  cudaStream_t stream;
  /// The SMs that the stream reaches, which steers the choice of a kernel. Zero for all.
  int sm_count;
  void* workspace;
  std::size_t workspace_bytes;
};

/// Matrix products by cuBLASLt. Unlike cuBLAS's own handle, it is tied to no stream and holds no
/// workspace, so it can follow a stage from one partition to another.
class cublas {
 public:
  cublas();

  /// Every address must be a multiple of 256, as those of CUDA's allocations are.
  void multiply(const matrix_product& product, const product_place& place) const;

 private:
  std::unique_ptr<cublasLtContext, cublasStatus_t (*)(cublasLtHandle_t)> handle_;
};

}  // namespace upscale
