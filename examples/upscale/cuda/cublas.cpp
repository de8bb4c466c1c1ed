#include "cuda/cublas.hpp"

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace upscale {
namespace {

void check(cublasStatus_t result, const char* action) {
  if (result != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("cuBLAS cannot ") + action + ": " +
                             cublasLtGetStatusString(result));
  }
}

cublasLtHandle_t make_handle() {
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle), "start");
  return handle;
}

/// `rows` and `columns` are those that the product sees.
cublasLtMatrixLayoutOpaque_t layout_of(cudaDataType type, unsigned rows, unsigned columns,
                                       bool transposed, std::int32_t batch) {
  if (transposed) {
    std::swap(rows, columns);
  }
  cublasLtMatrixLayoutOpaque_t layout{};
  check(cublasLtMatrixLayoutInit(&layout, type, rows, columns, rows), "describe a matrix");
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(cublasLtMatrixLayoutSetAttribute(&layout, attribute, &value, sizeof value),
          "describe a batch");
  };
  if (batch > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, std::int64_t{rows} * columns);
  }
  return layout;
}

cublasLtMatmulDescOpaque_t operation_of(const matrix_product& product, int sm_count) {
  cublasLtMatmulDescOpaque_t operation{};
  check(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, std::int32_t value) {
    check(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value),
          "describe a product");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, product.transposes_left ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, product.transposes_right ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sm_count);
  return operation;
}

}  // namespace

void check(cudaError_t result, const char* action) {
  if (result != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA cannot ") + action + ": " +
                             cudaGetErrorString(result));
  }
}

cublas::cublas() : handle_(make_handle(), cublasLtDestroy) {}

void cublas::multiply(const matrix_product& product, const product_place& place) const {
  const auto batch = static_cast<std::int32_t>(product.batch);
  auto operation = operation_of(product, place.sm_count);
  auto left = layout_of(CUDA_R_16BF, product.rows, product.depth, product.transposes_left, batch);
  auto right =
      layout_of(CUDA_R_16BF, product.depth, product.columns, product.transposes_right, batch);
  auto result = layout_of(CUDA_R_32F, product.rows, product.columns, false, batch);

  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference), "describe a workspace");
  const std::uint64_t room = place.workspace_bytes;
  check(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &room, sizeof room),
        "describe a workspace");
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handle_.get(), &operation, &left, &right, &result, &result,
                                       &preference, 1, &best, &found),
        "choose a kernel for bfloat16 matrices");
  check(found > 0 ? best.state : CUBLAS_STATUS_NOT_SUPPORTED,
        "find a kernel for bfloat16 matrices");

  const float one = 1;
  const float zero = 0;
  check(cublasLtMatmul(handle_.get(), &operation, &one, product.left, &left, product.right, &right,
                       &zero, product.result, &result, product.result, &result, &best.algo,
                       place.workspace, place.workspace_bytes, place.stream),
        "multiply matrices");
}

}  // namespace upscale
