#pragma once

#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

namespace spillway::test {

/// SPILLWAY_SEEDS asks for a longer search, and SPILLWAY_SEED for the one that failed.
inline std::vector<std::uint64_t> seeds(std::uint64_t usual) {
  if (const char* one = std::getenv("SPILLWAY_SEED")) {
    return {std::stoull(one)};
  }
  const char* asked = std::getenv("SPILLWAY_SEEDS");
  std::vector<std::uint64_t> all(asked != nullptr ? std::stoull(asked) : usual);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace spillway::test
