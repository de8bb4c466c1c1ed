#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "gpu/buffer.hpp"

namespace spillway::transport {

/// What one replica of a group sends another.
struct collective_piece {
  std::size_t group = 0;
  int from = 0;
  int to = 0;
  /// Replicas take turns together, counted from 0, and make the same calls within each.
  std::uint64_t turn = 0;
  /// The call that it is part of. Empty if it only says that the sender has ended the turn.
  std::string call;
  gpu::buffer data;
  /// As in a `message`. They are not passed on to the replica.
  std::uint64_t lends = 0;
  std::uint64_t fills = 0;
};

}  // namespace spillway::transport
