#include "runtime/serving/admission.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "tests/scheduling/seeds.hpp"

namespace spillway {
namespace {
using namespace std::chrono_literals;

/// Random arrivals at servers that take them in turn, in virtual time.
struct admission_trial {
  admission_trial(std::uint64_t seed, std::size_t servers, duration step_time, duration deadline)
      : random(seed), free_at(servers), step(step_time), gate(1024, deadline, servers) {}

  struct outcome {
    std::vector<duration> latencies;
    double refused = 0;
  };

  /// `load` is a multiple of what the servers can do.
  outcome offer(double load, int requests) {
    outcome result;
    std::exponential_distribution gap(load * static_cast<double>(free_at.size()));
    std::uniform_real_distribution spread(0.7, 1.3);
    for (int count = 0; count < requests; ++count) {
      now += scaled(step, gap(random));
      for (; !leaving.empty() && leaving.begin()->first <= now; leaving.erase(leaving.begin())) {
        const auto [entered, depth] = leaving.begin()->second;
        gate.leave(entered, depth, leaving.begin()->first);
      }
      if (gate.enter(now) != admission::verdict::admit) {
        ++result.refused;
        continue;
      }
      run_time& server = *std::ranges::min_element(free_at);
      server = std::max(server, now) + scaled(step, spread(random));
      leaving.emplace(server, std::pair(now, gate.under_way()));
      result.latencies.push_back(server - now);
    }
    std::ranges::sort(result.latencies);
    return result;
  }

  std::mt19937_64 random;
  std::vector<run_time> free_at;
  duration step;
  admission gate;
  run_time now{};
  std::multimap<run_time, std::pair<run_time, std::size_t>> leaving;
};

TEST(admission, overload_keeps_the_servers_busy_and_the_accepted_in_time) {
  for (const std::uint64_t seed : test::seeds(30)) {
    SCOPED_TRACE(seed);
    const duration deadline = 10ms * (5 + seed % 11);
    admission_trial trial(seed, 1 + seed % 4, 10ms, deadline);
    EXPECT_LT(trial.offer(0.3, 1000).refused, 5);

    constexpr int requests = 45'000;
    const auto [latencies, refused] = trial.offer(3, requests);
    EXPECT_LE(latencies[latencies.size() * 99 / 100], deadline);
    EXPECT_GT(requests - refused, 0.88 * requests / 3);
    EXPECT_LT(trial.offer(0.3, 2000).refused, 40);
  }
}

TEST(admission, follows_a_model_that_becomes_quicker) {
  admission_trial trial(1, 2, 20ms, 100ms);
  trial.offer(3, 5000);
  trial.step = 1ms;
  trial.offer(0.8, 5000);
  EXPECT_EQ(trial.offer(0.8, 5000).refused, 0);
}

TEST(admission, one_pause_costs_steady_callers_nothing) {
  constexpr std::size_t callers = 8;
  admission gate(1024, 50ms, 1);
  run_time now{};
  for (const duration time : {5ms, 5ms, 900ms, 5ms, 5ms}) {
    for (std::size_t caller = 0; caller < callers; ++caller) {
      ASSERT_EQ(gate.enter(now), admission::verdict::admit);
    }
    for (std::size_t caller = 0; caller < callers; ++caller) {
      gate.leave(now, caller + 1, now + time);
    }
    now += time;
  }
}

TEST(admission, a_stalled_model_and_a_full_queue_refuse) {
  admission timed(3, 50ms, 1);
  EXPECT_EQ(timed.enter(1s), admission::verdict::admit);
  EXPECT_EQ(timed.enter(1s + 51ms), admission::verdict::would_be_late);

  admission patient(2, std::nullopt, 1);
  EXPECT_EQ(patient.enter(0s), admission::verdict::admit);
  EXPECT_EQ(patient.enter(1h), admission::verdict::admit);
  EXPECT_EQ(patient.enter(1h), admission::verdict::queue_is_full);
}

}  // namespace
}  // namespace spillway
