#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

namespace spillway::gpu::cuda {

/// The driver's calls, found through the runtime so that nothing links libcuda.
struct driver {
  /// Throws device_error.
  driver();

  [[nodiscard]] bool has_green_contexts() const;
  [[nodiscard]] CUdevice device_at(int ordinal) const;
  /// As nvidia-smi spells it, after "GPU-" or "MIG-".
  [[nodiscard]] std::string bare_uuid(int ordinal) const;
  /// Brings the device up. The calling thread's context stays as it was.
  [[nodiscard]] CUcontext primary_context(int ordinal) const;

  PFN_cuDeviceGet_v2000 get_device = nullptr;
  PFN_cuDeviceGetUuid_v11040 get_uuid = nullptr;
  PFN_cuCtxGetCurrent_v4000 get_context = nullptr;
  PFN_cuCtxSetCurrent_v4000 set_context = nullptr;

  /// These are null where the driver lacks them.
  PFN_cuDeviceGetDevResource_v12040 get_resource = nullptr;
  PFN_cuDevSmResourceSplitByCount_v12040 split = nullptr;
  PFN_cuDevResourceGenerateDesc_v12040 describe = nullptr;
  PFN_cuGreenCtxCreate_v12040 create_green = nullptr;
  PFN_cuGreenCtxDestroy_v12040 destroy_green = nullptr;
  PFN_cuCtxFromGreenCtx_v12040 context_of_green = nullptr;
  PFN_cuGreenCtxStreamCreate_v12050 create_green_stream = nullptr;
};

/// Makes a context current, and puts back the thread's own afterwards.
class context_scope {
 public:
  context_scope(const driver& calls, CUcontext context) noexcept;
  context_scope(const context_scope&) = delete;
  context_scope& operator=(const context_scope&) = delete;
  ~context_scope();

 private:
  const driver& calls_;
  CUcontext former_ = nullptr;
};

}  // namespace spillway::gpu::cuda
