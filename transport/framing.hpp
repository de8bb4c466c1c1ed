#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <vector>

#include "transport/messenger.hpp"

namespace spillway::transport {

/// The host's memory. A larger piece, or message, is refused before it is allocated.
std::size_t max_piece_bytes();

/// The pieces that a message travels in, none of them empty. The first holds the header and every
/// small buffer. Each large buffer follows as it is, so that it is never copied.
std::vector<gpu::buffer> split(const message& whole);

/// The reverse of `split`, for one peer's pieces in the order in which they were sent.
class assembler {
 public:
  /// The message that `piece` completes, if any. Throws std::runtime_error if it is damaged.
  std::optional<message> add(gpu::buffer piece);

 private:
  void begin(const gpu::buffer& first);

  message partial_;
  /// The positions in `partial_` of the large buffers still to come.
  std::deque<std::size_t> missing_;
};

}  // namespace spillway::transport
