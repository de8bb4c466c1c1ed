#include "gpu/cuda/discovery.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <future>

#include "gpu/cuda/errors.hpp"
#include "gpu/cuda/links.hpp"
#include "gpu/cuda/nvml.hpp"
#include "gpu/cuda/partitions.hpp"

namespace spillway::gpu::cuda {
namespace {

std::string why_driver_is_insufficient() {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) {
    return "no NVIDIA driver is installed";
  }
  return fmt::format(
      "the NVIDIA driver is too old: it supports CUDA {}.{}, and this build needs CUDA {}. "
      "Update the driver",
      version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
}

std::string why_no_device() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible == nullptr
             ? "the NVIDIA driver finds no GPU"
             : fmt::format(
                   "CUDA_VISIBLE_DEVICES is \"{}\", which names no GPU of this host; "
                   "`nvidia-smi -L` lists them",
                   visible);
}

/// Such a cap lets a green context's kernels spread beyond its SMs, so the two are not combined.
bool mps_caps_threads() {
  const char* const percentage = std::getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
  const double cap = percentage == nullptr ? 0 : std::strtod(percentage, nullptr);
  return cap > 0 && cap < 100;
}

int attribute(cudaDeviceAttr which, int ordinal) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, ordinal), "read the GPU's attributes");
  return value;
}

device describe(const driver& calls, int ordinal) {
  const context_scope scope(calls, calls.primary_context(ordinal));
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "read the GPU's properties");
  device gpu{.kind = device_kind::gpu,
             .name = properties.name,
             .memory_bytes = properties.totalGlobalMem,
             .ordinal = ordinal,
             .sm_count = attribute(cudaDevAttrMultiProcessorCount, ordinal),
             .mps = attribute(cudaDevAttrMpsEnabled, ordinal) != 0};

  const std::string uuid = calls.bare_uuid(ordinal);
  // A container may lack NVML, and then only the name tells: "NVIDIA H100 MIG 1g.10gb".
  const bool mig = nvml_device::find("MIG-" + uuid) || gpu.name.find(" MIG ") != std::string::npos;
  gpu.uuid = (mig ? "MIG-" : "GPU-") + uuid;
  const auto known = nvml_device::find(gpu.uuid);
  gpu.form = mig ? "MIG" : known && known->is_virtual() ? "vGPU" : "whole";

  const auto divided = gpu.mps && mps_caps_threads() ? std::nullopt : divide(calls, ordinal);
  gpu.partitions = divided ? divided->sizes : std::vector{gpu.sm_count};
  gpu.sharing = divided ? by_green_contexts : by_time_slices;
  return gpu;
}

}  // namespace

int count_devices() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver) {
    throw device_error(why_driver_is_insufficient(), false);
  }
  if (result == cudaErrorNoDevice || (result == cudaSuccess && count == 0)) {
    throw device_error(why_no_device(), false);
  }
  check(result, "start CUDA");
  return count;
}

gpu_survey survey() {
  std::vector<std::future<device>> pending(count_devices());
  const driver calls;
  for (int ordinal = 0; std::future<device> & answer : pending) {
    answer = std::async(std::launch::async, describe, calls, ordinal++);
  }
  gpu_survey found;
  for (std::size_t ordinal = 0; ordinal < pending.size(); ++ordinal) {
    try {
      found.gpus.push_back(pending[ordinal].get());
    } catch (const device_error& error) {
      found.why_none += fmt::format("{}GPU {} is left out: {}", found.why_none.empty() ? "" : "; ",
                                    ordinal, error.what());
    }
  }
  add_links(found.gpus);
  return found;
}

}  // namespace spillway::gpu::cuda
