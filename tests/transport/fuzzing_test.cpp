#include <gtest/gtest.h>

#include <random>

#include "tests/transport/wire_fuzzing.hpp"

namespace spillway::test {
namespace {

// `./dev fuzz` searches further, guided by coverage and under sanitizers.
TEST(wire_fuzzing, damaged_messages_are_refused_or_do_no_harm) {
  const std::vector<fuzz_input> seeds = fuzz_seeds();
  ASSERT_FALSE(seeds.empty());
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): every run is the same.
  constexpr int rounds = 10'000;
  constexpr int messages = 3;
  fuzz_outcome total;
  for (int round = 0; round < rounds; ++round) {
    fuzz_input input = seeds[random() % seeds.size()];
    for (int joined = 1; joined < messages; ++joined) {
      const fuzz_input& more = seeds[random() % seeds.size()];
      input.insert(input.end(), more.begin() + 1, more.end());
    }
    for (auto changes = 1 + random() % 4; changes > 0; --changes) {
      // Small numbers are the likeliest to name another stage.
      input[random() % input.size()] = random() % (random() % 2 == 0 ? 10 : 256);
    }
    const fuzz_outcome outcome = feed_to_node(input);
    total.assembled += outcome.assembled;
    total.decoded += outcome.decoded;
    total.applied += outcome.applied;
  }
  // Each layer has refused some, and passed many on.
  EXPECT_LT(total.assembled, rounds * messages);
  EXPECT_LT(total.decoded, total.assembled - rounds / 10);
  EXPECT_LT(total.applied, total.decoded);
  EXPECT_GT(total.applied, rounds / 2);
}

}  // namespace
}  // namespace spillway::test
