#pragma once

#include <cstdint>
#include <limits>

namespace spillway {

/// Precedes each body that passes between the HTTP server and node 0, which are forks of one
/// process. A link serves one model, and begins with a frame whose `number` is its position.
struct link_frame {
  static constexpr std::uint64_t all_json = std::numeric_limits<std::uint64_t>::max();

  std::uint64_t number = 0;
  std::uint64_t body_bytes = 0;
  /// The JSON at the start of the body. The rest is binary tensors.
  std::uint64_t json_bytes = all_json;
  /// Of a request: when it had come, on the steady clock.
  std::int64_t received_ns = 0;
  /// Of a reply: that of the weights, or 0.
  std::uint64_t version = 0;
  /// Of a reply, as in HTTP.
  std::int32_t status = 0;
  /// The body is the bytes of the only input or output, and nothing else.
  std::int32_t is_raw = 0;
};

}  // namespace spillway
