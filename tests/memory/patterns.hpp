#pragma once

#include <cstdint>
#include <cstring>
#include <numeric>
#include <spillway/tensor.hpp>

namespace spillway::test {

inline constexpr std::int64_t kib = 1 << 10;
inline constexpr std::int64_t mib = 1 << 20;

/// Host bytes that tell both their position and their `seed`.
inline tensor pattern(std::int64_t bytes, std::uint64_t seed) {
  tensor made(dtype::uint64, {bytes / 8});
  auto* const words = static_cast<std::uint64_t*>(made.mutable_data());
  std::iota(words, words + made.size(), seed << 32);
  return made;
}

/// Every other word of twice as many, which `to_device` must copy even on the host.
inline tensor scattered(const tensor& words) {
  const std::int64_t count = words.shape()[0];
  tensor spread(dtype::uint64, {2 * count});
  const auto to = spread.mutable_values<std::uint64_t>();
  for (std::size_t position = 0; const std::uint64_t word : words.values<std::uint64_t>()) {
    to[2 * position++] = word;
  }
  return spread.sliced(0, 0, 2 * count, 2);
}

inline bool has_pattern(const tensor& found, std::uint64_t seed) {
  const tensor wanted = pattern(static_cast<std::int64_t>(found.size_bytes()), seed);
  return found.size() > 0 &&
         std::memcmp(found.bytes().data(), wanted.data(), found.size_bytes()) == 0;
}

}  // namespace spillway::test
