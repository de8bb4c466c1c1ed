#pragma once

#include <cmath>
#include <numbers>
#include <random>

namespace rollouts {

/// A pole hinged on a cart, which is pushed left or right every 20 ms: the problem of Barto, Sutton
/// and Anderson (1983), with the limits of Gymnasium's CartPole-v1. Units are metres and radians.
struct cart_pole {
  static constexpr int most_steps = 500;
  static constexpr double track_limit = 2.4;
  static constexpr double angle_limit = 12 * std::numbers::pi / 180;

  double position = 0;
  double velocity = 0;
  double angle = 0;
  double angular_velocity = 0;

  static cart_pole nearly_upright(std::mt19937_64& random) {
    std::uniform_real_distribution nudge(-0.05, 0.05);
    return {nudge(random), nudge(random), nudge(random), nudge(random)};
  }

  [[nodiscard]] bool has_failed() const {
    return std::abs(position) > track_limit || std::abs(angle) > angle_limit;
  }

  void push(bool to_the_right) {
    constexpr double gravity = 9.8;
    constexpr double pole_mass = 0.1;
    constexpr double total_mass = 1 + pole_mass;
    constexpr double half_length = 0.5;
    constexpr double force = 10;
    constexpr double seconds = 0.02;

    const double sine = std::sin(angle);
    const double cosine = std::cos(angle);
    const double swing = pole_mass * half_length * angular_velocity * angular_velocity * sine;
    const double drive = ((to_the_right ? force : -force) + swing) / total_mass;
    const double angular_acceleration =
        (gravity * sine - cosine * drive) /
        (half_length * (4.0 / 3 - pole_mass * cosine * cosine / total_mass));
    const double acceleration =
        drive - pole_mass * half_length * angular_acceleration * cosine / total_mass;

    position += seconds * velocity;
    velocity += seconds * acceleration;
    angle += seconds * angular_velocity;
    angular_velocity += seconds * angular_acceleration;
  }
};

}  // namespace rollouts
