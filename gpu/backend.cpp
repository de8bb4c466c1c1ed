#include "gpu/backend.hpp"

#include <dlfcn.h>

namespace spillway::gpu {

const backend& load_backend(const std::string& module) {
  void* const library = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* const found = library == nullptr ? nullptr : dlsym(library, backend_symbol);
  if (found == nullptr) {
    throw device_error(std::string("cannot load the CUDA back end: ") + dlerror(), false);
  }
  return *static_cast<const backend*>(found);
}

}  // namespace spillway::gpu
