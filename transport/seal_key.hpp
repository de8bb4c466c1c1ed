#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "transport/credentials.hpp"

namespace spillway::transport {

using seal = std::array<unsigned char, 16>;

/// Shows that bytes come from a holder of the run's token. It serves one direction of one link, and
/// depends on a challenge that the receiver has just drawn, so a seal is good nowhere else.
class seal_key {
 public:
  seal_key(const credentials& run, int sender, int receiver, std::string_view challenge);

  [[nodiscard]] seal seal_of(std::span<const std::byte> content) const;
  /// Takes the same time wherever `shown` is wrong.
  [[nodiscard]] bool made(const seal& shown, std::span<const std::byte> content) const;

 private:
  std::array<unsigned char, 32> key_{};
};

}  // namespace spillway::transport
