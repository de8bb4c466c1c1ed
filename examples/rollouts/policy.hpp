#pragma once

#include <array>
#include <cstddef>
#include <random>
#include <vector>

// Playing and learning by policy gradient. Nothing here knows of Spillway.
namespace rollouts {

/// The cart's position and velocity, and the pole's angle and angular velocity.
inline constexpr std::size_t observation_size = 4;

/// A policy: the log-odds of pushing right are these times the observation.
using weights = std::array<double, observation_size>;

/// What happened in some episodes, step by step.
struct experience {
  /// `observation_size` for each step.
  std::vector<double> observations;
  /// 1 for right and -1 for left.
  std::vector<double> pushes;
  /// How likely the policy that played was to push as it did.
  std::vector<double> chances;
  /// The discounted number of steps that the pole stayed up afterwards.
  std::vector<double> returns;
};

/// Plays one episode, drawing each push by its odds, and adds it to `record`.
void explore(const weights& policy, std::mt19937_64& random, experience& record);

/// Plays one episode with the likelier push at every step, and returns the number of steps.
int balance(const weights& policy, std::mt19937_64& random);

/// The direction in which `policy` would do better. `record` may come from an older policy.
weights policy_gradient(const weights& policy, const experience& record);

/// A policy and its RMSProp optimizer: everything that learning needs in order to carry on.
struct student {
  void ascend(const weights& gradient, double rate);

  weights policy{};
  weights mean_squared_gradient{};
  int updates = 0;
};

}  // namespace rollouts
