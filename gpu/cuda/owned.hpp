#pragma once

#include <memory>
#include <type_traits>

namespace spillway::gpu::cuda {

template <auto Destroy>
struct destroy_with {
  // A failure here follows a fault that has been reported, or comes as the process exits.
  void operator()(auto* handle) const { Destroy(handle); }
};

/// Owns one of CUDA's handles.
template <class Handle, auto Destroy>
using owned = std::unique_ptr<std::remove_pointer_t<Handle>, destroy_with<Destroy>>;

}  // namespace spillway::gpu::cuda
