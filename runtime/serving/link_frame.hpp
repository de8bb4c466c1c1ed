#pragma once

#include <cstdint>
#include <limits>

#include "runtime/data/request_field.hpp"

namespace spillway {

/// The path that a request has come by.
enum class request_form : std::uint8_t {
  inference,
  /// The body is the bytes of the only input or output, and nothing else.
  raw,
  // The replies to these are sent in pieces.
  inference_stream,
  chat,
  completion,
};

inline bool is_in_pieces(request_form form) { return form >= request_form::inference_stream; }
inline bool is_openai(request_form form) { return form >= request_form::chat; }

/// How the caller of `chat` or `completion` wants its reply.
enum class openai_delivery : std::uint8_t { whole, events, events_then_usage, events_with_usage };

/// Precedes each body that passes between the HTTP server and node 0, which are forks of one
/// process. A link serves one model, and begins with a frame whose `number` is its position.
struct link_frame {
  static constexpr std::uint64_t all_json = std::numeric_limits<std::uint64_t>::max();
  /// The status of a gap.
  static constexpr std::int32_t no_content = 204;

  std::uint64_t number = 0;
  std::uint64_t body_bytes = 0;
  /// The JSON at the start of the body. The rest is binary tensors.
  std::uint64_t json_bytes = all_json;
  /// Of a request: when it had come, on the steady clock.
  std::int64_t received_ns = 0;
  /// Of a reply: that of the weights, or 0.
  std::uint64_t version = 0;
  /// Of a piece of a reply.
  reply_span span = {};
  /// Of a reply, as in HTTP.
  std::int32_t status = 0;
  request_form form = request_form::inference;
  openai_delivery delivery = openai_delivery::whole;
};

}  // namespace spillway
