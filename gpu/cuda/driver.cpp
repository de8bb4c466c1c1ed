#include "gpu/cuda/driver.hpp"

#include <fmt/format.h>

#include "gpu/cuda/errors.hpp"
#include "gpu/open_device.hpp"

namespace spillway::gpu::cuda {
namespace {

/// `version` is the one in the name of the pointer's type: another may have another signature.
template <class Function>
void resolve(Function& function, const char* name, unsigned version) {
  void* address = nullptr;
  cudaDriverEntryPointQueryResult status{};
  check(cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault, &status),
        "reach the NVIDIA driver");
  function = reinterpret_cast<Function>(address);
}

}  // namespace

driver::driver() {
  resolve(get_device, "cuDeviceGet", 2000);
  resolve(get_uuid, "cuDeviceGetUuid", 11040);
  resolve(get_context, "cuCtxGetCurrent", 4000);
  resolve(set_context, "cuCtxSetCurrent", 4000);
  resolve(get_resource, "cuDeviceGetDevResource", 12040);
  resolve(split, "cuDevSmResourceSplitByCount", 12040);
  resolve(describe, "cuDevResourceGenerateDesc", 12040);
  resolve(create_green, "cuGreenCtxCreate", 12040);
  resolve(destroy_green, "cuGreenCtxDestroy", 12040);
  resolve(context_of_green, "cuCtxFromGreenCtx", 12040);
  resolve(create_green_stream, "cuGreenCtxStreamCreate", 12050);
  if (!(get_device && get_uuid && get_context && set_context)) {
    throw device_error("the NVIDIA driver lacks calls that every driver has; reinstall it", false);
  }
}

bool driver::has_green_contexts() const {
  return get_resource && split && describe && create_green && destroy_green && context_of_green &&
         create_green_stream;
}

CUdevice driver::device_at(int ordinal) const {
  CUdevice found = 0;
  check(get_device(&found, ordinal), "find the GPU");
  return found;
}

std::string driver::bare_uuid(int ordinal) const {
  CUuuid uuid{};
  check(get_uuid(&uuid, device_at(ordinal)), "read the GPU's UUID");
  std::string text;
  for (int at = 0; const char byte : uuid.bytes) {
    const bool dash = at == 4 || at == 6 || at == 8 || at == 10;
    text += fmt::format("{}{:02x}", dash ? "-" : "", static_cast<unsigned char>(byte));
    ++at;
  }
  return text;
}

CUcontext driver::primary_context(int ordinal) const {
  CUcontext former = nullptr;
  check(get_context(&former), "start the GPU");
  const context_scope keep(*this, former);
  check(cudaSetDevice(ordinal), "start the GPU");
  CUcontext primary = nullptr;
  check(get_context(&primary), "start the GPU");
  return primary;
}

// These fail only after a fault, which the calls made within the scope report.
context_scope::context_scope(const driver& calls, CUcontext context) noexcept : calls_(calls) {
  calls_.get_context(&former_);
  calls_.set_context(context);
}

context_scope::~context_scope() { calls_.set_context(former_); }

}  // namespace spillway::gpu::cuda
