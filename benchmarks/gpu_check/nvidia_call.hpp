#pragma once

#include <dlfcn.h>

namespace spillway::gpu_check {

/// Calls a C function of NVIDIA's that returns 0 on success. False if it is missing or fails.
template <class... Arguments>
bool nvidia_call(const char* library_name, const char* function, Arguments... arguments) {
  void* library = dlopen(library_name, RTLD_NOW);
  void* address = library != nullptr ? dlsym(library, function) : nullptr;
  return address != nullptr && reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) == 0;
}

}  // namespace spillway::gpu_check
