#pragma once

#include <cstddef>
#include <memory>

namespace spillway::gpu {

/// A run of bytes that stays valid while any copy of this exists.
struct buffer {
  std::shared_ptr<std::byte> data;
  std::size_t size = 0;
};

/// Uninitialized host memory. Never waits for a lock that a parked step could hold.
buffer allocate_host(std::size_t size);

}  // namespace spillway::gpu
