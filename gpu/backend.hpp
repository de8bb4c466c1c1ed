#pragma once

#include "gpu/open_device.hpp"

namespace spillway::gpu {

/// A back end does not link libspillway, so it is handed `current_stream`.
using stream_slot = stream*& (*)();

/// What the CUDA module offers, as its one symbol.
struct backend {
  /// Brings CUDA up in the calling process.
  gpu_survey (*survey)();
  std::shared_ptr<open_device> (*open)(const device& described, stream_slot current);
};

inline constexpr const char* backend_symbol = "spillway_cuda_backend_1";
/// Names a module to use in place of the one beside libspillway.
inline constexpr const char* backend_variable = "SPILLWAY_CUDA_BACKEND";

/// It stays loaded for good. Throws device_error.
const backend& load_backend(const std::string& module);

}  // namespace spillway::gpu
