#include "policy.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cart_pole.hpp"

namespace rollouts {
namespace {

constexpr double discount = 0.99;

/// Scaled so that each is about 1 when the pole is in trouble.
std::array<double, observation_size> observe(const cart_pole& cart) {
  return {cart.position / cart_pole::track_limit, cart.velocity,
          cart.angle / cart_pole::angle_limit, cart.angular_velocity};
}

double log_odds(const weights& policy, const double* observation) {
  return std::inner_product(policy.begin(), policy.end(), observation, 0.0);
}

double chance_of(double push, const weights& policy, const double* observation) {
  return 1 / (1 + std::exp(-push * log_odds(policy, observation)));
}

}  // namespace

void explore(const weights& policy, std::mt19937_64& random, experience& record) {
  cart_pole cart = cart_pole::nearly_upright(random);
  int steps = 0;
  for (; steps < cart_pole::most_steps && !cart.has_failed(); ++steps) {
    const auto seen = observe(cart);
    const double right = chance_of(1, policy, seen.data());
    const bool to_the_right = std::bernoulli_distribution(right)(random);
    record.observations.insert(record.observations.end(), seen.begin(), seen.end());
    record.pushes.push_back(to_the_right ? 1 : -1);
    record.chances.push_back(to_the_right ? right : 1 - right);
    cart.push(to_the_right);
  }
  for (int left = steps; left > 0; --left) {
    // Running out of time is no failure: such an episode counts as going on for ever.
    const double lost = cart.has_failed() ? std::pow(discount, left) : 0;
    record.returns.push_back((1 - lost) / (1 - discount));
  }
}

int balance(const weights& policy, std::mt19937_64& random) {
  cart_pole cart = cart_pole::nearly_upright(random);
  int steps = 0;
  for (; steps < cart_pole::most_steps && !cart.has_failed(); ++steps) {
    cart.push(log_odds(policy, observe(cart).data()) > 0);
  }
  return steps;
}

weights policy_gradient(const weights& policy, const experience& record) {
  const std::size_t steps = record.returns.size();
  const double baseline = std::reduce(record.returns.begin(), record.returns.end()) / steps;
  weights gradient{};
  for (std::size_t step = 0; step < steps; ++step) {
    const double* seen = &record.observations[step * observation_size];
    const double chance = chance_of(record.pushes[step], policy, seen);
    // A push counts for as much as this policy would have made it, with a cap against outliers.
    const double importance = std::min(2.0, chance / record.chances[step]);
    const double advantage = record.returns[step] - baseline;
    for (std::size_t i = 0; i < observation_size; ++i) {
      gradient[i] += importance * advantage * (1 - chance) * record.pushes[step] * seen[i] / steps;
    }
  }
  return gradient;
}

void student::ascend(const weights& gradient, double rate) {
  ++updates;
  const double novelty = std::max(0.05, 1.0 / updates);
  for (std::size_t i = 0; i < observation_size; ++i) {
    mean_squared_gradient[i] += novelty * (gradient[i] * gradient[i] - mean_squared_gradient[i]);
    policy[i] += rate * gradient[i] / (std::sqrt(mean_squared_gradient[i]) + 1e-8);
  }
}

}  // namespace rollouts
