#include "gpu/host/small_blocks.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace spillway::gpu {
namespace {

using bytes = std::vector<unsigned char, block_allocator<unsigned char>>;

TEST(small_blocks, are_never_given_to_two_owners_whichever_thread_frees_them) {
  std::mutex mutex;
  std::deque<std::vector<bytes>> passed_round;
  std::atomic<int> damaged = 0;
  const auto take_part = [&](unsigned seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 40; ++round) {
      std::vector<bytes> held(1 + random() % 1000);
      std::ranges::generate(held, [&] {
        const std::size_t size = 1 + random() % 600;
        return bytes(size, size % 251);
      });
      {
        const std::scoped_lock lock(mutex);
        passed_round.push_back(std::exchange(held, {}));
        if (passed_round.size() > 4) {
          held = std::move(passed_round.front());
          passed_round.pop_front();
        }
      }
      for (const bytes& each : held) {
        damaged += each == bytes(each.size(), each.size() % 251) ? 0 : 1;
      }
    }
  };
  {
    const std::jthread first(take_part, 1);
    const std::jthread second(take_part, 2);
    take_part(3);
  }
  EXPECT_EQ(damaged, 0);
}

}  // namespace
}  // namespace spillway::gpu
