#pragma once

#include <stdexcept>

#include "gpu/device.hpp"

namespace spillway::gpu_check {

/// The GPU under test: the first that Spillway sees. Throws if there is none.
inline gpu::device first_gpu() {
  const gpu::gpu_survey survey = gpu::find_gpus();
  if (survey.gpus.empty()) {
    throw std::runtime_error("Spillway sees no GPU: " + survey.why_none);
  }
  return survey.gpus.front();
}

}  // namespace spillway::gpu_check
