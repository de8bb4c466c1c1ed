#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <memory>
#include <spillway/context.hpp>
#include <stdexcept>
#include <string>

#include "matrix_device.hpp"

/// The CUDA module's entry point. The caller owns the result, which `ctx` must outlive.
extern "C" upscale::matrix_device* upscale_new_cuda_device(spillway::context& ctx);

namespace upscale {

/// The GPU of the stage that `ctx` belongs to. The module, which lies in `folder`, is loaded only
/// now, so that a host without CUDA's libraries can run the rest.
inline std::unique_ptr<matrix_device> open_cuda_device(const std::filesystem::path& folder,
                                                       spillway::context& ctx) {
  void* module = dlopen((folder / "libupscale_cuda.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module != nullptr ? dlsym(module, "upscale_new_cuda_device") : nullptr;
  if (entry == nullptr) {
    throw std::runtime_error(std::string("the network cannot run on the GPU: ") + dlerror() +
                             ". Install cuBLAS, or set CUDA_VISIBLE_DEVICES= to use the cores.");
  }
  return std::unique_ptr<matrix_device>(
      reinterpret_cast<decltype(&upscale_new_cuda_device)>(entry)(ctx));
}

}  // namespace upscale
