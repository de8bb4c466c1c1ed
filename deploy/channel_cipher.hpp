#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace spillway::deploy {

/// Encrypts and authenticates one direction of a control channel, whose notes must come in order.
class channel_cipher {
 public:
  /// Each end draws one challenge, so a recorded note is good on no other connection.
  channel_cipher(std::string_view token, std::string_view senders_challenge,
                 std::string_view receivers_challenge);

  std::vector<std::uint8_t> seal(std::span<const std::uint8_t> plain);
  /// Nothing unless it is the next that the sender sealed.
  std::optional<std::vector<std::uint8_t>> open(std::span<const std::uint8_t> sealed);

 private:
  std::array<std::uint8_t, 32> key_{};
  std::array<std::uint8_t, 24> nonce_{};
};

}  // namespace spillway::deploy
