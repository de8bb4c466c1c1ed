#pragma once

#include <optional>

#include "transport/credentials.hpp"
#include "transport/messenger.hpp"

namespace spillway::transport {

/// The first two messages each way on a link: the protocol version, and then the terms. A node
/// tells its terms only to a peer that it has heard from, which has so shown that it has the token.
class handshake {
 public:
  /// `own` must outlive it.
  explicit handshake(const credentials& own) : own_(&own) {}

  [[nodiscard]] message greeting() const { return {.header = {own_->protocol}}; }
  /// Takes the peer's next message, and returns the answer, if it needs one. Throws
  /// std::runtime_error, with both values, if the two nodes differ.
  std::optional<message> hear(const message& said);
  [[nodiscard]] bool is_complete() const { return heard_ == 2; }

 private:
  const credentials* own_;
  int heard_ = 0;
};

}  // namespace spillway::transport
