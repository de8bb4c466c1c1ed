#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "gpu/buffer.hpp"

namespace spillway::transport {

/// Memory that the processes of one host share. It has no name in any file system,
/// so it cannot outlive them.
struct staging_area {
  /// Sent as it is. One of zeros names no area.
  struct ticket {
    std::int32_t process = 0;
    std::int32_t descriptor = 0;
    /// Random, because on another host the first two may name anything.
    std::uint64_t label = 0;
  };

  /// Nothing if the host has no descriptor or memory to spare.
  static std::optional<staging_area> make(std::size_t bytes);
  /// Nothing if the area is on another host, or hidden from this process.
  static std::optional<gpu::buffer> view(const ticket& of, std::size_t bytes);

  gpu::buffer memory;
  /// Good for as long as `memory` is held.
  ticket admission;
};

}  // namespace spillway::transport
