#include "gpu/cuda/errors.hpp"

#include <fmt/format.h>

#include <new>

#include "gpu/open_device.hpp"

namespace spillway::gpu::cuda {
namespace {

bool is_sticky(cudaError_t error) {
  switch (error) {
    case cudaErrorECCUncorrectable:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorContained:
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorTensorMemoryLeak:
    case cudaErrorMpsClientTerminated:
    case cudaErrorExternalDevice:
      return true;
    default:
      return false;
  }
}

}  // namespace

void check(cudaError_t result, std::string_view action) {
  if (result == cudaSuccess) {
    return;
  }
  cudaGetLastError();  // Or it would be reported again, as a failed launch.
  const bool sticky = is_sticky(result);
  throw device_error(
      fmt::format("cannot {}: {} ({}, {}){}", action, cudaGetErrorString(result),
                  cudaGetErrorName(result), static_cast<int>(result),
                  sticky ? ". This ends all GPU work in the process, and may have been caused by "
                           "any stage on the GPU"
                         : ""),
      sticky);
}

// The driver and the runtime give the same number to each error that they share.
void check(CUresult result, std::string_view action) {
  check(static_cast<cudaError_t>(result), action);
}

bool succeeded(cudaError_t result, std::string_view action) {
  if (is_sticky(result)) {
    check(result, action);
  }
  if (result != cudaSuccess) {
    cudaGetLastError();
  }
  return result == cudaSuccess;
}

void check_allocation(cudaError_t result) {
  if (result == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw std::bad_alloc();
  }
  check(result, "allocate GPU memory");
}

}  // namespace spillway::gpu::cuda
