#include "gpu/cuda/system.hpp"

#include <dlfcn.h>

namespace spillway::gpu::cuda {

void* nvml_symbol(const char* name) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  return library == nullptr ? nullptr : dlsym(library, name);
}

const char* infiniband_folder() { return "/sys/class/infiniband"; }

}  // namespace spillway::gpu::cuda
